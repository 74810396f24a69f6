//! The client's side of [`Await::Observe`].

use std::collections::BTreeMap;
use std::time::Instant;

use banyan_sched::JobSelector;

use super::{Client, ClientEvent, Error};
use crate::message::{Await, FromClient, Progress, Request, Response};
use crate::stream::{Chunk, OutputCollector, StreamBody, StreamMessage};
use crate::view::EndedJobs;

impl Client {
    /// Passes a job's latest and further output to `on_output`, wherever else that output goes, until the job
    /// ends or `on_output` fails. The job is not held up: output that `on_output` is too slow for is left
    /// out, and a line on the standard error channel says so.
    pub async fn observe<E: From<Error>>(
        &mut self,
        job: JobSelector,
        mut on_output: impl FnMut(&[Chunk]) -> Result<(), E>,
    ) -> Result<EndedJobs, E> {
        self.withdraw_all();
        self.begin(Request::Await(Await::Observe(job)))?;
        let mut collectors = BTreeMap::<_, OutputCollector>::new();
        loop {
            match self.next_event().await? {
                ClientEvent::Reply(_, Ok(Response::Ended(ended))) => return Ok(*ended),
                ClientEvent::Reply(_, result) => {
                    return Err(result
                        .map_or_else(Error::from, |_| Error::Unexpected)
                        .into());
                }
                ClientEvent::Progress(_, Progress::Notice(notice)) => (self.on_notice)(&notice),
                ClientEvent::Stream(node, StreamMessage { attempt, body }) => {
                    let StreamBody::Output(sink, segment) = body else {
                        continue;
                    };
                    let collector = collectors.entry((attempt, sink)).or_default();
                    if let Some(delivery) = collector.receive(Instant::now(), node, segment) {
                        on_output(&delivery.chunks)?;
                        collector.written(Instant::now(), node, delivery.end);
                    }
                    while let Some((node, receipt)) = collector.poll_receipt() {
                        let body = StreamBody::Receipt(sink, receipt);
                        let message = FromClient::Stream(node, StreamMessage { attempt, body });
                        self.reconnector.send(&message);
                    }
                }
                ClientEvent::Progress(..) | ClientEvent::Rerouted | ClientEvent::Heartbeat => {}
            }
        }
    }
}
