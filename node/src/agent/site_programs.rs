//! Runs the site's programs for mail and for burst buffers. The agent limits how many run at once.

use std::collections::BTreeMap;
use std::os::unix::process::ExitStatusExt;
use std::process::Stdio;
use std::time::Duration;

use banyan_agent::Input;
use banyan_agent::io::ProgramRun;
use banyan_protocol::site_programs::{MAX_FAILURE_BYTES, SiteTask};
use banyan_sched::{Exit, units};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio::time::timeout;

use super::script::{ProcessGroupGuard, describe_spawn_error, read_head};

const SEARCH_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
/// How long a program that has failed may take to close its standard error.
const STDERR_TIMEOUT: Duration = Duration::from_secs(1);

/// The programs that run. Dropping a program's sender kills it.
#[derive(Default)]
pub struct ProgramRunner(BTreeMap<SiteTask, (oneshot::Sender<()>, tokio::task::JoinHandle<()>)>);

impl ProgramRunner {
    /// Runs the program on a separate thread, as starting it reads from a file system that may hang.
    pub fn start(
        &mut self,
        task: SiteTask,
        run: Box<ProgramRun>,
        results: mpsc::UnboundedSender<Input>,
    ) {
        self.0.retain(|_, (_, thread)| !thread.is_finished());
        let (keep_alive, killed) = oneshot::channel();
        let thread = tokio::task::spawn_blocking(move || {
            let result = Handle::current().block_on(async {
                let too_slow = |_| Err(format!("has not ended in {}", units::format_duration(run.timeout)));
                tokio::select! {
                    biased;
                    _ = killed => Err("was stopped".into()),
                    result = timeout(run.timeout, run_to_end(&run)) => result.unwrap_or_else(too_slow),
                }
            });
            let result = result.map_err(|fault| format!("{} {fault}", run.program));
            let _ = results.send(Input::ProgramEnded(task, result));
        });
        self.0.insert(task, (keep_alive, thread));
    }

    pub fn kill(&mut self, task: SiteTask) {
        self.0.remove(&task);
    }

    /// Kills all programs. The next owner runs them again.
    pub async fn finish(self) {
        for thread in Vec::from_iter(self.0.into_values().map(|(_, thread)| thread)) {
            let _ = thread.await;
        }
    }
}

/// An error is worded to follow the program's name. Dropping the future kills the program's process group.
async fn run_to_end(run: &ProgramRun) -> Result<(), String> {
    let mut command = Command::new(&run.program);
    command
        .args(&run.arguments)
        .current_dir("/")
        .process_group(0);
    command
        .env_clear()
        .env("PATH", SEARCH_PATH)
        .envs(run.variables.iter().cloned());
    command
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped());
    let mut child = command
        .spawn()
        .map_err(|error| describe_spawn_error(&error))?;
    let group = ProcessGroupGuard::of(&child);
    let (Some(mut stdin), Some(stderr)) = (child.stdin.take(), child.stderr.take()) else {
        return Err("has no pipes".into());
    };
    let stderr = tokio::spawn(read_head(stderr, MAX_FAILURE_BYTES));
    // A program need not read its input.
    let _ = stdin.write_all(run.input.as_bytes()).await;
    drop(stdin);
    let status = child
        .wait()
        .await
        .map_err(|error| describe_spawn_error(&error))?;
    if status.success() {
        // `mail` may leave `sendmail` to deliver in the background.
        group.spare();
        return Ok(());
    }
    drop(group);
    let exit = status
        .code()
        .map_or(Exit::Signal(status.signal().unwrap_or(0) as u8), |code| {
            Exit::Code(code as u8)
        });
    match timeout(STDERR_TIMEOUT, stderr).await {
        Ok(Ok(Ok(text))) if !text.trim_ascii().is_empty() => Err(format!(
            "{exit}: {}",
            String::from_utf8_lossy(text.trim_ascii())
        )),
        _ => Err(exit.to_string()),
    }
}
