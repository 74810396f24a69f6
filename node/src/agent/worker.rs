//! A thread that carries out blocking work in order, and whose results are inputs for the agent. A *task*
//! here is one piece of that work, not a job's process.

use banyan_agent::Input;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

/// The event loop's handle on the thread. The queues have no bound, so the agent must limit its tasks.
pub struct Worker<T> {
    tasks: UnboundedSender<T>,
    results: UnboundedReceiver<Input>,
    /// The body of the thread, until the first task starts it.
    unstarted: Option<Box<dyn FnOnce() + Send>>,
}

impl<T: Send + 'static> Worker<T> {
    /// `run` must handle tasks until their queue closes. It only borrows the queues, so whatever it owns is
    /// dropped before [`Self::finish`] returns.
    pub fn new(
        run: impl FnOnce(&mut UnboundedReceiver<T>, &UnboundedSender<Input>) + Send + 'static,
    ) -> Self {
        let (tasks, mut queue) = unbounded_channel();
        let (sender, results) = unbounded_channel();
        Self {
            tasks,
            results,
            unstarted: Some(Box::new(move || run(&mut queue, &sender))),
        }
    }

    pub fn submit(&mut self, task: T) {
        let _ = self.tasks.send(task);
        if let Some(body) = self.unstarted.take() {
            tokio::task::spawn_blocking(body);
        }
    }

    /// Waits for an input. Cancelling this loses nothing.
    pub async fn next(&mut self) -> Input {
        let input = self.results.recv().await;
        input.expect("the worker runs while it can get tasks")
    }

    /// Waits until all tasks are done, and the thread has closed its files.
    pub async fn finish(mut self) {
        drop((self.tasks, self.unstarted));
        while self.results.recv().await.is_some() {}
    }
}
