//! Calls whose response carries nothing, and what their errors mean.

use banyan_api::Client;
use banyan_api::client::Error;
use banyan_api::message::{Await, Change, ErrorKind, Request};

use crate::failure::Outcome;

/// Asks the instance to make `change`.
pub async fn change(client: &mut Client, change: Change) -> Outcome {
    Ok(client.call(Request::Change(change)).await.map(drop)?)
}

/// Waits until the instance has answered `request`.
pub async fn wait(client: &mut Client, request: Await) -> Outcome {
    Ok(client.call(Request::Await(request)).await.map(drop)?)
}

/// Whether the instance has turned the request down, so that nothing was changed.
pub fn is_refusal(error: &Error) -> bool {
    use ErrorKind::{Denied, NotFound, Refused};
    matches!(error.kind(), Some(Refused | NotFound | Denied))
}

/// Takes the answer to a query about accounts or QOS. An instance at cluster version 1 refuses these, and has none.
pub fn default_at_version_1<T: Default>(answer: Result<T, Error>) -> Result<T, Error> {
    match answer {
        Err(error) if is_refusal(&error) => Ok(T::default()),
        answer => answer,
    }
}
