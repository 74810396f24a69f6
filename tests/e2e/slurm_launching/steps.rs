//! What a step gets of its job, where Slurm 22.05 differs from current releases or is not set up for it.

use banyan_tests::{Cluster, RunCaptured, Terminal};

use super::Site;

/// Runs `$1` with the options `$2` in the background, and says whether a step with the options `$3` can run
/// beside it.
const BESIDE: &str = r#"$1 -n1 $2 sh -c 'touch started; until [ -e over ]; do sleep 0.02; done' &
until [ -e started ]; do sleep 0.02; done
if $1 -n1 $3 --test-only true 2>&1 | grep -qE 'Unknown|not known'; then echo waits; else $1 -n1 $3 echo beside; fi
touch over; wait; rm started over"#;

#[test]
fn run_and_srun_give_a_step_the_same() {
    let site = Site::usual();
    site.script(
        "show",
        "echo $SLURM_NTASKS:$SLURM_NNODES:$SLURM_CPUS_ON_NODE",
    );
    for (job, step, expected) in [
        ("-N 2 -n 4", "-N 2", "4:2:2"),
        ("-N 2 -n 4", "-n 2", "2:2:2"),
        ("-N 2 -n 4", "-n 1 --exact", "1:1:1"),
        ("-N 2 -n 4", "-n 1 --overlap", "1:1:2"),
        ("-N 2 -n 4 -c 1", "-n 1", "1:1:1"),
        ("-N 2 -n 4 -c 2", "-n 1", "1:1:2"),
        ("-N 2 --ntasks-per-node 2", "-N 1", "2:1:2"),
        ("-N 2 --exclusive", "", "2:2:4"),
        ("-N 2 --exclusive -c 2", "", "4:2:4"),
        ("-c 4", "-c 2", "2:1:4"),
        ("-N 2 --exclusive --mem-per-cpu 10", "-n 8", "8:2:4"),
        ("-n 6 -O -w n0", "", "6:1:1"),
    ] {
        let both = format!("banyan run {step} ./show | uniq; srun {step} ./show | uniq");
        let found = site.sh(&format!("salloc {job} sh -c '{both}'")).ok();
        assert_eq!(
            found,
            format!("{expected}\n{expected}\n"),
            "[{job}] [{step}]"
        );
    }
}

#[test]
fn a_step_keeps_the_next_waiting_unless_both_take_only_a_part() {
    let site = Site::usual();
    site.script("beside", BESIDE);
    for (job, first, second, expected) in [
        ("-n 2", "", "--exact", "waits"),
        ("-n 2", "--exclusive", "--exclusive", "beside"),
        ("-n 2", "", "--overlap", "beside"),
        ("-n 2 -c 1", "", "", "beside"),
        ("-n 2 -c 1 --mem 100", "", "", "waits"),
        ("-n 2 -c 1 --mem 100", "--mem 0", "", "beside"),
        ("-n 2 -c 1 --mem-per-cpu 100", "", "", "beside"),
    ] {
        let steps =
            ["'banyan run'", "srun"].map(|run| format!("./beside {run} '{first}' '{second}'"));
        let found = site
            .sh(&format!("salloc {job} sh -c \"{}\"", steps.join("; ")))
            .ok();
        assert_eq!(
            found,
            format!("{expected}\n{expected}\n"),
            "[{job}] [{first}] [{second}]"
        );
    }
}

#[test]
fn a_step_that_waits_names_the_step_in_its_way() {
    let site = Site::usual();
    let script = "srun -n1 -w n0 sleep 600 & srun -n1 -w n1 sh -c 'echo $SLURM_STEP_ID >step; touch started; sleep 600' &
        until [ -e started ]; do sleep 0.02; done; srun -n1 -w n1 true";
    site.script("job", script);
    let mut salloc = site.shell_command();
    let salloc = salloc
        .arg("exec salloc -N 2 --ntasks-per-node 2 ./job")
        .start();
    let said = salloc.await_stderr("--exact or --overlap");
    let expected = format!("as 1.{} is running", site.read("step").trim_end());
    assert!(said.contains(&expected), "{said}");
}

#[test]
fn a_step_sees_the_gpus_of_its_job_or_those_that_it_asks_for() {
    let config = "[[node]]\nnames = 'n[0-1]'\ngpus = 4";
    let site = Site::start(Cluster::plan(2).cores(4).config(config));
    site.script("show", "echo \"[$CUDA_VISIBLE_DEVICES]\"");
    for (job, step, expected) in [
        ("--gres gpu:2", "", "[0,1]"),
        ("--gres gpu:2", "--gres gpu:1", "[0]"),
        ("--gres gpu:2", "--gres none", "[]"),
        ("--gres gpu:2", "--overlap", "[0,1]"),
        ("--exclusive", "", "[]"),
        ("--exclusive", "-G 3", "[0,1,2]"),
        ("-n 2 -N 1 --gpus-per-task 1", "", "[0] [1]"),
        ("-N 2 -G 4", "", "[0,1] [0,1]"),
        ("-N 2 -G 4", "-n 1", "[0,1]"),
        ("-G 4 --gpus-per-task 2 -N 1", "-n 1", "[0,1]"),
        ("--gres gpu:2 --ntasks-per-gpu 1", "", "[0] [1]"),
        (
            "-N 2 -n 4 --gres gpu:2",
            "--ntasks-per-gpu 1",
            "[0] [0] [1] [1]",
        ),
        (
            "--gres gpu:2 --cpus-per-gpu 2 --mem-per-gpu 10",
            "-G 1",
            "[0]",
        ),
    ] {
        let both = ["banyan run", "srun"].map(|run| format!("{run} {step} ./show | sort | xargs"));
        let found = site
            .sh(&format!("salloc {job} sh -c '{}'", both.join("; ")))
            .ok();
        assert_eq!(
            found,
            format!("{expected}\n{expected}\n"),
            "[{job}] [{step}]"
        );
    }
    let launcher = "srun --external-launcher -c 1 --mem 1 sh -c './show; srun -n 1 echo beside'";
    let found = site.sh(&format!("salloc -n 2 -N 1 --gpus-per-task 1 {launcher}"));
    assert_eq!(found.ok(), "[0,1]\nbeside\n");
}

#[test]
fn a_step_from_outside_has_the_defaults_of_its_job() {
    let site = Site::usual();
    site.sh("salloc --no-shell -N 2 -n 4 -c 2").ok();
    for command in ["run --jobid 1", "--in 1 run"] {
        let variables = "sh -c 'echo $SLURM_JOB_ID $SLURM_NTASKS $SLURM_CPUS_PER_TASK'";
        assert_eq!(
            site.run(&format!("{command} {variables}")).ok(),
            "1 4 2\n".repeat(4)
        );
    }
    site.run("run --jobid 9 true").fails(1, &["no job 9"]);
    site.run("run --jobid x true").fails(2, &["--jobid"]);
}

#[test]
fn srun_finds_its_job_or_makes_one() {
    let site = Site::usual();
    let id = "printenv SLURM_JOB_ID";
    site.sh(&format!(
        "sbatch -W -o out --export=NONE --wrap 'srun sh -c \"{id}; command -v srun\"'"
    ))
    .ok();
    let out = site.read("out");
    assert!(
        out.starts_with("1\n/") && !out.contains("/usr/bin"),
        "{out}"
    );
    let without_id = format!("salloc env -u SLURM_JOB_ID -u SLURM_JOBID srun {id}");
    assert_eq!(site.sh(&without_id).ok(), "3\n");
    let nested = site
        .sh(&format!("salloc banyan alloc sh -c '{id}; srun {id}'"))
        .ok();
    let ids = Vec::from_iter(nested.lines());
    assert!(
        ids[0] == ids[1] && ids[0].parse::<i64>().unwrap() > 4,
        "{nested}"
    );
    for inner in ["srun", "env -u BANYAN_JOB_ID srun --overlap"] {
        let refusal = site.sh(&format!("srun {inner} true")).exits(1).stderr;
        assert!(refusal.contains("takes no steps"), "{refusal}");
    }
}

#[test]
fn an_interactive_shell_of_srun_is_a_task_and_takes_steps() {
    let site = Site::usual();
    site.script(
        "work",
        "echo $SLURM_JOB_ID $SLURM_PROCID/$SLURM_NTASKS $SLURM_CPUS_ON_NODE $SLURMD_NODENAME $(($SLURM_TASK_PID - $PPID))
srun sh -c 'echo $SLURM_JOB_ID.$SLURM_STEP_ID $SLURMD_NODENAME' | sort
mpiexec.hydra printenv PMI_SIZE | uniq",
    );
    let line = "PS1=ready: banyan slurm srun -N 2 --ntasks-per-node 2 -K --pty sh";
    let mut terminal = Terminal::open(&site, line);
    terminal.await_text("ready:", 1);
    terminal.press("./work </dev/null >out; sleep 0\n");
    terminal.await_text("ready:", 2);
    assert_eq!(
        site.read("out"),
        "1 0/4 2 n0 0\n1.0 n0\n1.0 n0\n1.0 n1\n1.0 n1\n4\n"
    );
    let visit = site.sh("srun --jobid 1 --overlap -n 1 -w n1 printenv SLURMD_NODENAME");
    assert_eq!(visit.ok(), "n1\n");
    terminal.press("exit 4\n");
    assert_eq!(terminal.finish().0, Some(4));
}

#[test]
fn a_step_distributes_its_ranks_as_its_job_does() {
    let site = Site::usual();
    site.script("show", "echo $SLURM_PROCID $SLURM_NODEID");
    let nodes = |command: &str| format!("{command} ./show | sort | cut -c 3 | xargs");
    for (job, step, expected) in [
        ("cyclic", "", "0 1 0 1 0 1\n"),
        ("plane=2", "", "0 0 1 1 0 1\n"),
        ("cyclic", "-m block", "0 0 0 1 1 1\n"),
    ] {
        let outside = "env -i PATH=$PATH BANYAN_SOCKET=$BANYAN_PARENT_SOCKET banyan run --jobid $SLURM_JOB_ID";
        let steps = ["banyan run", "srun", outside].map(|run| nodes(&format!("{run} {step}")));
        let steps = steps.join("; ");
        let found = site.sh(&format!(
            "salloc -N 2 --ntasks-per-node 3 -m {job} sh -c '{steps}'"
        ));
        assert_eq!(found.ok(), expected.repeat(3), "[{job}] [{step}]");
    }
}

#[test]
fn sattach_follows_the_tasks_that_it_is_asked_for() {
    let site = Site::usual();
    site.script(
        "task",
        "touch started; until [ -e over ]; do echo $SLURM_PROCID; sleep 0.05; done; exit 3",
    );
    site.sh("sbatch -N 2 --wrap 'srun ./task'; until [ -e started ]; do sleep 0.02; done")
        .ok();
    let mut sattach = site.shell_command();
    let sattach = sattach.arg("exec sattach -l --output-filter 1 1.0").start();
    sattach.await_stdout("1: 1\n", 3);
    assert!(!sattach.stdout().contains('0'), "{}", sattach.stdout());
    site.sh("sattach --pty 1.0").exits(1);
}

#[test]
fn sbcast_reaches_every_node_and_leaves_no_part_behind() {
    let site = Site::usual();
    site.sh("mkdir copies; seq 500000 >source; salloc --no-shell -N 2")
        .ok();
    // Both nodes write to the same directory here, so only their errors tell them apart.
    site.sh("sbcast -j 1 source copies/a && cmp source copies/a")
        .ok();
    let nodes_that_refuse = |options: &str| {
        let stderr = site
            .sh(&format!("sbcast -j 1 {options} source copies/a"))
            .exits(17)
            .stderr;
        ["n0: ", "n1: "].map(|node| stderr.contains(node))
    };
    assert_eq!(nodes_that_refuse(""), [true, true]);
    assert_eq!(nodes_that_refuse("-w n1"), [false, true]);
    site.sh("sbcast -fj 1 source copies").exits(21);
    assert_eq!(site.sh("ls -A copies").ok(), "a\n");
}
