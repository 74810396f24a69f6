//! Words a mail, and calls the site's mail program as Slurm calls its `MailProg`. Sites' wrappers parse the
//! subject and the variables, so those have Slurm's form.

use std::time::Duration;

use banyan_protocol::slurm::CLUSTER_NAME;
use banyan_sched::{Exit, FailureCause, JobState, MailType, count, is_mail_address, units};
use banyan_state::{Mail, RequestUse};

use super::plain_line;
use crate::io::ProgramRun;

const TIMEOUT: Duration = Duration::from_secs(120);
/// Keeps each line within the 998 bytes that mail allows.
const MAX_VALUE_BYTES: usize = 600;

/// Fails if an address could be taken for anything else. The user's name has not been checked before.
pub fn program_run(program: &str, mail: &Mail) -> Result<ProgramRun, String> {
    let recipients = match &*mail.recipients {
        "" => vec![&*mail.user.name],
        list => list.split_terminator(',').collect(),
    };
    if let Some(bad) = recipients.iter().find(|address| !is_mail_address(address)) {
        return Err(format!(
            "{bad:?} is no mail address, so job {} needs --mail-user",
            mail.job.0
        ));
    }
    Ok(ProgramRun {
        program: program.into(),
        arguments: vec!["-s".into(), subject(mail), recipients.join(",")],
        variables: variables(mail),
        input: body(mail),
        timeout: TIMEOUT,
    })
}

fn occasion(mail: &Mail) -> String {
    match mail.occasion {
        MailType::Begin => "Began".into(),
        MailType::End | MailType::ArrayTasks => "Ended".into(),
        MailType::Fail => "Failed".into(),
        MailType::Requeue => "Requeued".into(),
        MailType::InvalidDependency => "Invalid dependency".into(),
        MailType::StageOut => "StageOut/Teardown".into(),
        MailType::TimeLimit(100) => "Reached time limit".into(),
        MailType::TimeLimit(percent) => format!("Reached {percent}% of time limit"),
    }
}

fn slurm_state(mail: &Mail) -> &'static str {
    match (mail.state, mail.cause) {
        (JobState::Pending | JobState::Starting, _) => "PENDING",
        (JobState::Running, _) => "RUNNING",
        (JobState::Suspended, _) => "SUSPENDED",
        (JobState::Preempted, _) => "PREEMPTED",
        (JobState::Completed, _) => "COMPLETED",
        (JobState::Timeout, _) => "TIMEOUT",
        (JobState::Cancelled, _) | (_, Some(FailureCause::Dependency)) => "CANCELLED",
        (_, Some(FailureCause::Oom)) => "OUT_OF_MEMORY",
        (_, Some(FailureCause::NodeLost)) => "NODE_FAIL",
        (JobState::Failed, _) => "FAILED",
    }
}

/// As in `1-02:03:04`.
fn clock(time: Duration) -> String {
    let seconds = time.as_secs();
    let days = Some(seconds / 86_400).filter(|&days| days > 0);
    let days = days.map(|days| format!("{days}-")).unwrap_or_default();
    format!(
        "{days}{:02}:{:02}:{:02}",
        seconds / 3600 % 24,
        seconds / 60 % 60,
        seconds % 60
    )
}

fn run_time(mail: &Mail) -> Duration {
    mail.used.map_or(Duration::ZERO, |used| used.elapsed)
}

fn subject(mail: &Mail) -> String {
    let job = mail.job.0;
    let id = match mail.array {
        Some((array, _)) if mail.is_summary => format!("Array Summary Job_id={0}_* ({0})", array.0),
        Some((array, index)) => format!("Array Task Job_id={}_{index} ({job})", array.0),
        None => format!("Job_id={job}"),
    };
    let name = plain_line(&mail.name, MAX_VALUE_BYTES);
    let (state, status) = (slurm_state(mail), mail.exit.map_or(0, Exit::status));
    let detail = match (mail.occasion, mail.members) {
        (MailType::End | MailType::Fail, Some(members)) => {
            let is_mixed = (1..members.all).contains(&members.failed);
            let state = if is_mixed { "Mixed" } else { state };
            match mail.exit {
                Some(Exit::Signal(signal)) => format!(", Mixed, MaxSignal [{signal}]"),
                _ => format!(", {state}, ExitCode [{}-{status}]", members.lowest_status),
            }
        }
        _ if mail.is_summary => String::new(),
        (MailType::Begin, _) => format!(", Queued time {}", clock(mail.queued)),
        (MailType::InvalidDependency, _) => String::new(),
        (MailType::End | MailType::Fail, _) => format!(
            ", Run time {}, {state}, ExitCode {status}",
            clock(run_time(mail))
        ),
        _ => format!(", Run time {}", clock(run_time(mail))),
    };
    // In a header, `=?` begins an encoded word, which could hold any character.
    format!("Slurm {id} Name={name} {}{detail}", occasion(mail)).replace("=?", "=_")
}

fn variables(mail: &Mail) -> Vec<(&'static str, String)> {
    let job = mail
        .array
        .filter(|_| mail.is_summary)
        .map_or(mail.job, |(array, _)| array);
    let (code, signal) = match mail.exit {
        Some(Exit::Code(code)) => (code, 0),
        Some(Exit::Signal(signal)) => (0, signal),
        None => (0, 0),
    };
    let mut variables = Vec::new();
    let mut set = |names: &[&'static str], value: &dyn ToString| {
        let value = plain_line(&value.to_string(), 2 * MAX_VALUE_BYTES);
        variables.extend(names.iter().map(|&name| (name, value.clone())));
    };
    set(&["BANYAN_JOB_ID", "SLURM_JOB_ID", "SLURM_JOBID"], &job.0);
    set(&["BANYAN_JOB_NAME", "SLURM_JOB_NAME"], &mail.name);
    set(&["BANYAN_JOB_USER", "SLURM_JOB_USER"], &mail.user.name);
    set(&["BANYAN_JOB_UID", "SLURM_JOB_UID"], &mail.user.uid);
    set(&["BANYAN_JOB_GID", "SLURM_JOB_GID"], &mail.user.gid);
    set(
        &["BANYAN_PARTITION", "SLURM_JOB_PARTITION"],
        &mail.partition,
    );
    set(&["BANYAN_NODELIST", "SLURM_JOB_NODELIST"], &mail.nodelist);
    set(&["BANYAN_MAIL_TIME"], &(mail.stamp.wall.0 / 1_000_000));
    set(&["SLURM_CLUSTER_NAME"], &CLUSTER_NAME);
    set(&["SLURM_JOB_MAIL_TYPE"], &occasion(mail));
    set(&["SLURM_JOB_STATE"], &slurm_state(mail));
    set(&["SLURM_JOB_QUEUED_TIME"], &clock(mail.queued));
    set(&["SLURM_JOB_RUN_TIME"], &clock(run_time(mail)));
    set(&["SLURM_JOB_EXIT_CODE2"], &format!("{code}:{signal}"));
    set(&["SLURM_JOB_EXIT_CODE_MAX"], &code);
    let wait_status = (u32::from(code) << 8) | u32::from(signal);
    set(&["SLURM_JOB_EXIT_CODE"], &wait_status);
    if let Some(members) = mail.members {
        set(&["SLURM_ARRAY_TASK_COUNT"], &members.all);
        match signal {
            0 => set(&["SLURM_JOB_EXIT_CODE_MIN"], &members.lowest_status),
            _ => set(&["SLURM_JOB_TERM_SIGNAL_MAX"], &signal),
        }
    }
    if let Some((array, index)) = mail.array {
        set(&["BANYAN_ARRAY_ID", "SLURM_ARRAY_JOB_ID"], &array.0);
        if !mail.is_summary {
            set(&["BANYAN_ARRAY_INDEX", "SLURM_ARRAY_TASK_ID"], &index);
        }
    }
    variables
}

/// Every line begins with a label, as `mail` may take a line that begins with `~` for a command.
fn body(mail: &Mail) -> String {
    let id = match (mail.array, mail.members) {
        (Some((array, _)), Some(_)) => array.0.to_string(),
        (Some((array, index)), None) => format!("{}_{index}", array.0),
        (None, _) => mail.job.0.to_string(),
    };
    let mut lines = vec![
        ("Job", id),
        ("Name", mail.name.clone()),
        ("Event", occasion(mail)),
        ("State", format!("{:?}", mail.state).to_lowercase()),
        ("Reason", reason(mail)),
        ("Partition", mail.partition.clone()),
        ("Nodes", mail.nodelist.clone()),
    ];
    match (mail.occasion, mail.used) {
        (MailType::Begin, used) => {
            let limit = used.and_then(|used| used.time_limit);
            lines.push(("Waited", units::format_duration(mail.queued)));
            lines.push((
                "Time limit",
                limit.map_or("none".into(), units::format_duration),
            ));
        }
        // The nodes report CPU time and memory at the end.
        (MailType::TimeLimit(..100), Some(used)) => {
            lines.extend(use_lines(used).into_iter().take(1))
        }
        (_, Some(used)) => lines.extend(use_lines(used)),
        (_, None) => lines.push(("Time", "it has not run".into())),
    }
    let shown = lines.into_iter().filter(|(_, value)| !value.is_empty());
    let line = |(label, value): (&str, String)| {
        format!(
            "{:12}{}\n",
            format!("{label}:"),
            plain_line(&value, MAX_VALUE_BYTES)
        )
    };
    shown.map(line).collect()
}

fn reason(mail: &Mail) -> String {
    match (mail.members, &mail.reason, mail.exit) {
        (Some(members), ..) => {
            let first = members
                .first_failed
                .map(|index| format!("; the first that did not has the index {index}"));
            let (completed, all) = (
                members.all.saturating_sub(members.failed),
                count(members.all, "member"),
            );
            format!(
                "{completed} of {all} completed{}",
                first.unwrap_or_default()
            )
        }
        (None, Some(reason), _) => reason.to_string(),
        (None, None, Some(exit)) => format!("it {exit}"),
        (None, None, None) => String::new(),
    }
}

fn use_lines(used: RequestUse) -> [(&'static str, String); 3] {
    let part = |amount: String, whole: String, share: f64| match share.is_finite() {
        true => format!("{amount} of {whole} ({:.0}%)", 100.0 * share),
        false => amount,
    };
    let time = |spent: Duration, given: Duration| {
        part(
            units::format_duration(spent),
            units::format_duration(given),
            spent.div_duration_f64(given),
        )
    };
    let (peak, memory) = (used.usage.peak_kib.div_ceil(1024), used.node_memory);
    let memory = part(
        format!("{peak} MiB"),
        format!("{memory} MiB"),
        peak as f64 / memory as f64,
    );
    [
        (
            "Time",
            time(used.elapsed, used.time_limit.unwrap_or_default()),
        ),
        ("CPU time", time(used.usage.cpu_time(), used.core_time)),
        ("Memory", format!("{memory} at the peak on one node")),
    ]
}

#[cfg(test)]
mod tests {
    use banyan_sched::{JobId, Usage, User};
    use banyan_state::MemberCounts;
    use proptest::prelude::*;

    use super::*;

    fn failed_job(name: &str, user: &str) -> Mail {
        let hour = Duration::from_secs(3600);
        Mail {
            occasion: MailType::Fail,
            stamp: Default::default(),
            user: User {
                uid: 1,
                name: user.into(),
                gid: 1,
                groups: Default::default(),
            },
            recipients: String::new(),
            job: JobId(7),
            array: None,
            is_summary: false,
            members: None,
            name: name.into(),
            state: JobState::Failed,
            cause: Some(FailureCause::Exit),
            reason: Some(name.to_owned().into()),
            exit: Some(Exit::Code(3)),
            partition: "all".into(),
            nodelist: "n1".into(),
            queued: Duration::ZERO,
            used: Some(RequestUse {
                elapsed: 25 * hour,
                time_limit: Some(100 * hour),
                core_time: 50 * hour,
                node_memory: 1000,
                usage: Usage {
                    cpu_us: (5 * hour).as_micros() as u64,
                    peak_kib: 900 << 10,
                },
            }),
        }
    }

    #[test]
    fn a_mail_says_how_much_of_the_request_was_used() {
        let run = program_run("/bin/mail", &failed_job("fit", "ada")).unwrap();
        let subject = "Slurm Job_id=7 Name=fit Failed, Run time 1-01:00:00, FAILED, ExitCode 3";
        assert_eq!(run.arguments, ["-s", subject, "ada"]);
        for share in ["(25%)\nCPU", "(10%)\nMemory", "900 MiB of 1000 MiB (90%)"] {
            assert!(run.input.contains(share), "{}", run.input);
        }
    }

    #[test]
    fn an_arrays_subject_has_the_range_of_its_exits() {
        let mut mail = failed_job("fit", "ada");
        (mail.array, mail.is_summary) = (Some((JobId(4), 2)), true);
        let start = "Slurm Array Summary Job_id=4_* (4) Name=fit";
        for (failed, lowest_status, exit, end) in [
            (1, 0, Exit::Code(4), "Mixed, ExitCode [0-4]"),
            (3, 1, Exit::Code(2), "FAILED, ExitCode [1-2]"),
            (3, 1, Exit::Signal(9), "Mixed, MaxSignal [9]"),
        ] {
            mail.exit = Some(exit);
            mail.members = Some(MemberCounts {
                all: 3,
                failed,
                first_failed: Some(0),
                lowest_status,
            });
            assert_eq!(subject(&mail), format!("{start} Failed, {end}"));
        }
        (mail.occasion, mail.members) = (MailType::Begin, None);
        assert_eq!(subject(&mail), format!("{start} Began"));
    }

    #[test]
    fn a_users_name_that_is_no_address_never_reaches_the_program() {
        for user in ["-Xfile", "|sh", "a,b", ""] {
            assert!(
                program_run("/bin/mail", &failed_job("fit", user)).is_err(),
                "{user}"
            );
        }
    }

    proptest! {
        #[test]
        fn a_name_stays_text(name in "(\r|\n|\0|\u{1b}|\u{2028}|~!|=|\\?|Bcc: a|é){0,400}") {
            let run = program_run("/bin/mail", &failed_job(&name, "ada")).unwrap();
            let values = run.variables.iter().map(|(_, value)| value);
            prop_assert!(!run.arguments.iter().chain(values).any(|text| text.contains(char::is_control)));
            prop_assert!(!run.arguments[1].contains("=?"));
            for line in run.input.split_terminator('\n') {
                prop_assert!(line.starts_with(char::is_uppercase) && !line.starts_with("Bcc"));
                prop_assert!(line.len() < 998 && !line.contains(char::is_control));
            }
        }
    }
}
