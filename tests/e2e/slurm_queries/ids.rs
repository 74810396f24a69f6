//! Every form of id, given to every command that takes one.

use banyan_tests::{Cluster, wait_until};

use super::{await_output, output, shell, start};

/// Prints its own id until it is stopped, and writes it to the file `got` at SIGUSR1.
const TALK: &str = r#"own=${BANYAN_JOB_PATH-$BANYAN_JOB_ID}; trap 'echo $own >got' USR1; touch ready-$own
    while :; do echo $own; sleep 0.1; done 2>/dev/null"#;

/// Submits the jobs of [`IDS`]. The checks from inside run in job 8.
const SUBMIT: &str = r#"banyan submit ./talk; banyan submit ./talk
    banyan submit -a 3 ./talk; sbatch talk; sbatch -a 3 --wrap 'srun -o %J.out ./talk'
    sbatch -n 5 --wrap '
        srun -n 1 --exact -o %J.out ./talk & until [ -e ready-8.0 ]; do sleep 0.02; done
        banyan submit -a 5 ./talk
        banyan batch --here nested
        banyan submit ./talk; wait; sleep 600'"#;

/// For each id: the own id of what it names; the id of its first line in `sacct`; the job that `squeue -j` and
/// `seff` describe, which for a step is the step's job; and the job of `scontrol show job`, which takes no step.
#[rustfmt::skip]
const IDS: [[&str; 5]; 11] = [
    ["1",         "1",     "1",         "1",   "1"],
    ["2.0",       "2",     "2.0",       "2",   "Invalid"],
    ["3_3",       "4",     "3_3",       "4",   "4"],
    ["3_3.0",     "4",     "3_3.0",     "4",   "Invalid"],
    ["5.batch",   "5",     "5.batch",   "5",   "Invalid"],
    ["6_3.0",     "7.0",   "6_3.0",     "7",   "Invalid"],
    ["8.0",       "8.0",   "8.0",       "8",   "Invalid"],
    ["8.1_5",     "8.2",   "8.1_5",     "8.2", "8.2"],
    ["8.3.0",     "8.3.0", "8.3.0",     "8.3", "Invalid"],
    ["8.3.batch", "8.3",   "8.3.batch", "8.3", "Invalid"],
    ["8.4.0",     "8.4",   "8.4.0",     "8.4", "Invalid"],
];

/// Commands for the id `$id`, each with the column of [`IDS`] that it must print.
#[rustfmt::skip]
const COMMANDS: [(&str, usize); 14] = [
    // These name a step's job as it was given.
    ("banyan show --json $id | jq -r .id | sed s/^6_3/7/", 1),
    ("banyan jobs --json $id | jq -r '.[].id' | sed s/^6_3/7/", 1),
    ("banyan logs $id | head -1", 1),
    ("banyan attach $id | head -1", 1),
    ("banyan signal USR1 $id && got", 1),
    ("scancel -s USR1 $id && got", 1),
    ("banyan update --comment $$$id $id && banyan jobs --json $own | jq -r --arg c $$$id '.[] | select(.comment == $c).id'", 1),
    ("banyan hold $id 2>&1 | grep -q 'not pending' && banyan timeleft $id | sed s/unlimited/$own/", 1),
    ("sacct -nP -j $id -o jobid | head -1", 2),
    ("sstat -nP -j $id -o jobid | sed \"s/^$id.0$/$id/\"", 2),
    ("squeue -hs $id -o %i | sed \"s/^$id.0$/$id/\"", 2),
    ("squeue -hj $id -o %A", 3),
    ("seff $id | sed -n 's/^Job ID: //p'", 3),
    ("scontrol show job $id 2>&1 | grep -Eo '^JobId=[0-9.]+|Invalid' | sed s/JobId=//", 4),
];

#[test]
fn every_command_takes_every_form_of_id_inside_and_outside_a_job() {
    let cluster = start(Cluster::plan(1).cores(16));
    cluster.script("talk", TALK);
    cluster.script("nested", "banyan run -o %J.out ./talk & . ./talk");
    output(&cluster, SUBMIT);
    let mut check =
        "got() { until [ -s got ]; do sleep 0.02; done; cat got; rm got; }\n".to_owned();
    let mut expected = Vec::new();
    for row @ [id, own, _, _, _] in IDS {
        wait_until(own, || cluster.path(&format!("ready-{own}")).exists());
        // The job's log may lag behind its steps.
        await_output(
            &cluster,
            &format!("sacct -nPj {id} -o state | head -1"),
            "RUNNING\n",
        );
        for (command, column) in COMMANDS {
            check += &format!("id={id} own={own}; result=$({{ {command}; }} 2>&1); echo $result\n");
            expected.push((id, command, row[column]));
        }
    }
    cluster.script("check", &check);
    for line in ["./check", "banyan run --jobid 8 --overlap -n 1 ./check"] {
        let printed = output(&cluster, line);
        let results = expected.iter().zip(printed.lines());
        let wrong = Vec::from_iter(results.filter(|((.., wanted), got)| wanted != got));
        assert!(wrong.is_empty(), "{line}: {wrong:#?}");
        assert_eq!(printed.lines().count(), expected.len());
    }

    let scripts = "scontrol write batch_script 8.3 -; banyan show --script 8.3";
    assert_eq!(
        output(&cluster, scripts).matches("\nbanyan run -o").count(),
        2
    );
    let followed =
        "sattach 2.0 2>&1 | head -1; sattach --layout 2.0 | head -1; sattach 8.3.0 2>&1 | head -1";
    assert_eq!(output(&cluster, followed), "2\nJob step layout:\n8.3.0\n");
    output(&cluster, "banyan requeue -H 2.0; scontrol requeuehold 8.4");
    await_output(
        &cluster,
        "squeue -hj 2,8.4 -o %r",
        &"JobHeldUser\n".repeat(2),
    );
    output(&cluster, "banyan release 2.0 8.4.0");
    for [id, own, ..] in IDS {
        output(&cluster, &format!("banyan cancel {id}"));
        let waited = shell(&cluster, &format!("banyan wait --any {id}"));
        assert!(
            waited.stderr.contains("was cancelled"),
            "{id}: {}",
            waited.stderr
        );
        assert_eq!(
            cluster.run(&format!("show --json {own}")).json()["state"],
            "cancelled"
        );
    }
}
