//! `top`: a full-screen view of the instance that refreshes itself.

mod panels;

use std::io::{IsTerminal, stdin, stdout};
use std::time::Duration;

use banyan_api::Client;
use clap::Args;
use nix::sys::signal::Signal;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until, timeout};

use self::panels::{Panels, View};
use crate::failure::{Failure, Outcome};
use crate::run::signals::Signals;
use crate::run::stdio;
use crate::run::terminal::{self, RawMode};
use crate::{cli, console, job};

const KEY_HELP: &str = "a all  n nodes  j jobs  t tree  e events  q quit";
const CTRL_C: u8 = 3;
/// If a refresh takes longer, the status line says that the view is out of date.
const REFRESH_TIMEOUT: Duration = Duration::from_secs(5);
/// The height of a view that is printed once.
const PRINTED_ROWS: usize = 100;

#[derive(Args)]
pub struct TopArgs {
    /// The time between refreshes
    #[arg(short = 'd', long, value_name = "DURATION", default_value = "1s", value_parser = cli::parse_timeout)]
    interval: Duration,
    /// Print one view and exit, which is the default without a terminal
    #[arg(long)]
    once: bool,
}

/// Switches to the terminal's alternate screen, without a cursor or line wrapping, until this is dropped.
struct Screen(Option<RawMode>);

impl Screen {
    fn enter() -> Outcome<Self> {
        let screen = Self(RawMode::enter());
        console::print("\x1b[?1049h\x1b[?25l\x1b[?7l").map(|()| screen)
    }

    fn draw(&self, status: &str, panels: &[String]) -> Outcome {
        self.0.iter().for_each(RawMode::reapply);
        let rows = usize::from(terminal::window_size().rows);
        let lines = panels::fit(panels, rows.saturating_sub(1));
        let body = String::from_iter(lines.iter().map(|line| format!("\r\n\x1b[K{line}")));
        let status = console::escape(status);
        console::print(format!("\x1b[H\x1b[J\x1b[7m{status}\x1b[0m{body}"))
    }
}

impl Drop for Screen {
    fn drop(&mut self) {
        let _ = console::print("\x1b[?7h\x1b[?25h\x1b[?1049l");
    }
}

/// Runs `banyan top`.
pub async fn top(mut client: Client, args: TopArgs) -> Outcome {
    let (mut source, mut view) = (Panels::default(), View::default());
    let mut panels = source.gather(&mut client, view).await?;
    if args.once || !stdout().is_terminal() {
        return console::print(panels::fit(&panels, PRINTED_ROWS).join("\n") + "\n");
    }
    let (mut client, mut signals) = (client.on_notice(|_| {}), Signals::catch(true)?);
    let screen = Screen::enter()?;
    let mut keys = if stdin().is_terminal() {
        stdio::spawn_reader()?
    } else {
        mpsc::channel(1).1
    };
    let (mut shown_at, mut due) = (job::now(), Instant::now() + args.interval);
    let mut problem: Option<String> = None;
    loop {
        let time = console::local_time_seconds(shown_at);
        let status = problem.as_deref().unwrap_or(KEY_HELP);
        screen.draw(&format!("banyan at {time}  {status}"), &panels)?;
        let next = async {
            sleep_until(due).await;
            timeout(REFRESH_TIMEOUT, source.gather(&mut client, view)).await
        };
        tokio::select! {
            outcome = next => {
                due = Instant::now() + args.interval;
                match outcome {
                    Ok(Ok(new)) => (panels, shown_at, problem) = (new, job::now(), None),
                    Ok(Err(error)) => problem = Some(format!("out of date: {error}")),
                    Err(_) => problem = Some("out of date: the instance does not answer".to_owned()),
                }
            }
            Some(pressed) = keys.recv() => {
                if pressed.contains(&b'q') || pressed.contains(&CTRL_C) {
                    return Ok(());
                }
                (view, due) = (pressed.iter().rev().find_map(view_of).unwrap_or(view), Instant::now());
            }
            caught = signals.next() => {
                if !matches!(caught.signal, Signal::SIGWINCH | Signal::SIGCONT) {
                    return Err(Failure::signalled(caught.signal as i32));
                }
            }
        }
    }
}

fn view_of(key: &u8) -> Option<View> {
    Some(match key {
        b'a' => View::All,
        b'n' => View::Nodes,
        b'j' => View::Jobs,
        b't' => View::Tree,
        b'e' => View::Events,
        _ => return None,
    })
}
