//! The mail program is a script that writes files. Nothing is sent.

use std::time::Duration;

use banyan_sched::{BurstBuffer, JobSpec, MailRequest};
use banyan_tests::{Cluster, wait_until};

use super::{configure, submit};

/// Writes each mail to `mail-JOB-TYPE` in the background, as `mail` leaves the delivery to `sendmail`.
const MAILER: &str = r#"cd "${0%/*}"
[ -e broken ] && { echo 'no route' >&2; exit 75; }
[ -e slow ] && { touch hanging; while [ -e slow ]; do sleep 0.05; done; exit 1; }
mail=$(printf '%s\n' "$@" "$SLURM_JOB_STATE $BANYAN_JOB_NAME"; cat)
(sleep 0.1; printf '%s\n' "$mail" >"new$$"; mv "new$$" "mail-$SLURM_JOB_ID-$SLURM_JOB_MAIL_TYPE") &"#;

fn start(nodes: usize) -> Cluster {
    let cluster = Cluster::plan(nodes).fresh().start();
    cluster.script("mailer", MAILER);
    configure(&cluster, "mail_program = 'mailer'");
    cluster
}

fn ask(spec: &mut JobSpec, types: &str) {
    let (types, recipients) = (types.parse().unwrap(), "ada@example.org,bob".into());
    spec.mail = Some(Box::new(MailRequest { types, recipients }));
}

fn await_mail(cluster: &Cluster, job: u64, occasion: &str) -> String {
    let name = format!("mail-{job}-{occasion}");
    wait_until(&name, || cluster.path(&name).exists());
    cluster.read(&name)
}

#[test]
fn a_mail_says_why_the_job_ended_and_keeps_its_name_as_text() {
    let cluster = start(1);
    let failed = submit(&cluster, "exit 3", |spec| {
        spec.name = "a\n~!b\rBcc: $(c)".into();
        ask(spec, "ALL");
    });
    let timed_out = submit(&cluster, "sleep 100", |spec| {
        spec.time_limit = Some(Duration::from_secs(3)).into();
        ask(spec, "END,TIME_LIMIT,TIME_LIMIT_50");
    });
    assert!(await_mail(&cluster, failed, "Began").contains("Began, Queued time 00:00:0"));
    let mail = await_mail(&cluster, failed, "Failed");
    let lines = Vec::from_iter(mail.lines());
    assert!(
        lines[1].starts_with("Slurm Job_id=1 Name=a ~!b Bcc: $(c) Failed, Run time 00:00:0"),
        "{mail}"
    );
    assert_eq!(
        [lines[0], lines[2], lines[3]],
        ["-s", "ada@example.org,bob", "FAILED a ~!b Bcc: $(c)"]
    );
    for words in [
        "FAILED, ExitCode 3",
        "exited with status 3",
        "\nCPU time: ",
        "\nMemory: ",
    ] {
        assert!(mail.contains(words), "{mail}");
    }
    await_mail(&cluster, timed_out, "Reached 50% of time limit");
    await_mail(&cluster, timed_out, "Reached time limit");
    let mail = await_mail(&cluster, timed_out, "Ended");
    assert!(
        mail.contains("TIMEOUT") && mail.contains(" of 3s (1"),
        "{mail}"
    );
    assert!(
        cluster
            .run("slurm scontrol show config")
            .ok()
            .contains("/mailer\n")
    );
}

#[test]
fn a_broken_mailer_is_reported_and_a_failover_loses_no_mail() {
    let mut cluster = start(3);
    cluster.write("broken", "");
    let id = submit(&cluster, "true", |spec| ask(spec, "END"));
    wait_until("doctor reports the mailer", || {
        cluster
            .run("doctor")
            .text()
            .contains("exited with status 75: no route")
    });
    assert!(
        cluster
            .run("events")
            .ok()
            .contains("cannot be sent for now")
    );
    cluster.write("slow", "");
    std::fs::remove_file(cluster.path("broken")).unwrap();
    wait_until("the mailer hangs", || cluster.path("hanging").exists());
    cluster.run("run true").ok();
    cluster.kill(cluster.service("mail").0);
    std::fs::remove_file(cluster.path("slow")).unwrap();
    assert!(await_mail(&cluster, id, "Ended").contains("COMPLETED, ExitCode 0"));
}

#[test]
fn the_mail_for_a_stage_out_tells_of_its_failure_although_the_job_had_failed() {
    let cluster = start(1);
    cluster.script(
        "mailer",
        &MAILER.replace("$SLURM_JOB_MAIL_TYPE", "${SLURM_JOB_MAIL_TYPE%/*}"),
    );
    let buffer =
        "[burst_buffer]\ncapacity = '1M'\nstage_in = '/bin/true'\nstage_out = '/bin/false'";
    configure(&cluster, &format!("mail_program = 'mailer'\n{buffer}"));
    let job = submit(&cluster, "exit 3", |spec| {
        spec.burst_buffer = Some(Box::new(BurstBuffer {
            size: 1,
            directives: String::new(),
        }));
        ask(spec, "STAGE_OUT");
    });
    let mail = await_mail(&cluster, job, "StageOut");
    assert!(mail.contains("could not be staged out"), "{mail}");
}
