//! Tests of how the command line, variables and JSON lines combine into a job.
use std::time::Duration;

use banyan_sched::{
    ClusterVersion, Gpus, JobKind, JobUpdate, Memory, Per, ResourceRequest, Sharing, Submission,
    TimeLimit,
};
use clap::{Args, Command, FromArgMatches};
use serde_json::{Value, json};

use crate::batch::BatchArgs;
use crate::options::UpdateOptions;
use crate::{CommandLine, Frontend, JobOptions, Layer, OptionParser, Resolved, SubmitArgs, values};

pub const FRONTEND: Frontend = Frontend {
    warn: |_| (),
    inherited: crate::read_inherited,
};

/// Builds the job of `VARIABLE=VALUE... submit OPTION...`, with the keys of `line` overriding the options.
fn job(typed: &str, line: Value) -> Result<Submission, String> {
    let words = shlex::split(typed).unwrap();
    let (variables, words) =
        words.split_at(words.iter().position(|word| word == "submit").unwrap());
    let variables = variables
        .iter()
        .map(|assignment| assignment.split_once('=').unwrap());
    let variables = variables.map(|(name, value)| (name.to_owned(), value.into()));
    let command = SubmitArgs::augment_args(Command::new("submit"));
    let matches =
        (command.try_get_matches_from(words)).map_err(|error| values::error_message(&error))?;
    let typed = CommandLine::<SubmitArgs>::from_arg_matches(&matches).unwrap();
    let Resolved {
        mut parser,
        layer: defaults,
        ..
    } = typed.resolve_with_variables(&variables.collect(), FRONTEND.warn)?;
    let layer = parser.layer_from_json(line.as_object().unwrap(), &[])?;
    let submission = parser
        .parse(&defaults, &layer)?
        .single
        .into_submission(FRONTEND);
    Ok(submission?.0)
}

fn parse_request(options: &str) -> Result<ResourceRequest, String> {
    job(&format!("submit {options} true"), json!({})).map(|job| job.spec.request)
}

#[test]
fn counts_of_nodes_tasks_and_gpus_complete_each_other() {
    for (options, counts, gpus) in [
        ("-N 2-8", [2, 8, 0, 0], None),
        ("-N 2-8 -n 3", [2, 3, 3, 0], None),
        ("-N 3-8 -n 2", [2, 0, 2, 0], None),
        ("-N 1k --gres gpu:0", [1024, 0, 0, 0], None),
        ("-N 1-15:4", [1, 13, 0, 0], None),
        ("-N 2 -B 2:3:2", [2, 0, 0, 12], None),
        ("-B 2:*:2", [0, 0, 0, 0], None),
        (
            "--sockets-per-node 2 --ntasks-per-socket 3",
            [0, 0, 0, 6],
            None,
        ),
        ("-G 3 --ntasks-per-gpu 2", [0, 0, 6, 0], Some((3, Per::Job))),
        ("-n 6 --ntasks-per-gpu 2", [0, 0, 6, 0], Some((3, Per::Job))),
        (
            "--gres gpu:3 --ntasks-per-gpu 2",
            [0, 0, 0, 6],
            Some((3, Per::Node)),
        ),
        (
            "--gpus-per-socket 2 -B 3",
            [0, 0, 0, 0],
            Some((6, Per::Node)),
        ),
        ("-G 4", [0, 0, 0, 0], Some((4, Per::Job))),
        ("--gres gpu:2,fpga", [0, 0, 0, 0], Some((2, Per::Node))),
        ("-G 6 --gpus-per-node 2", [3, 0, 0, 0], Some((2, Per::Node))),
        ("-G 6 --gpus-per-task 2", [0, 0, 3, 0], Some((2, Per::Task))),
        (
            "-G 8 --gres gpu:4 --gpus-per-task 2",
            [2, 0, 4, 2],
            Some((2, Per::Task)),
        ),
    ] {
        let request = parse_request(options).unwrap();
        let found = [
            request.nodes,
            request.max_nodes,
            request.tasks,
            request.tasks_per_node,
        ];
        assert_eq!(found.map(Option::unwrap_or_default), counts, "{options}");
        let model = None;
        let gpus = gpus.map(|(count, per)| Box::new(Gpus { count, per, model }));
        assert_eq!(request.gpus, gpus, "{options}");
    }
}

#[test]
fn contradictions_are_named() {
    for (options, expected) in [
        ("-N 3-2", "rising range"),
        ("-N 2 -n 4 --ntasks-per-node 1", "allow 2"),
        ("--mem 1 --mem-per-cpu 1", "cannot be used with"),
        ("-G 5 --gpus-per-task 2", "cannot be split"),
        ("-G 4 --gpus-per-task 2 -n 3", "call for 2 tasks"),
        ("-G 4 --gpus-per-node 2 -N 3", "call for 2 nodes"),
        ("-G a:2 --gpus-per-task b:1", "one model"),
        ("--gres gpu:1 --gpus-per-node 2", "once"),
        ("-G 99999999999", "from 1 to"),
        ("-w n[1-2] -x n2", "excludes it"),
        ("-n 3 --ntasks-per-gpu 2", "no multiple"),
        ("-n 3 -G 1 --ntasks-per-gpu 2", "call for 2 tasks"),
        ("--ntasks-per-gpu 2", "needs a number of GPUs"),
        ("--exclusive=mcs", "MCS"),
        ("--exclusive=topo", "switch"),
        ("--exclusive -s", "cannot be used with"),
        ("-t 1 --time-min 2", "longer than"),
        ("--x11", "run or alloc"),
        ("--get-user-env", "--get-user-env"),
        ("--nice 5", "write --nice=5"),
    ] {
        let error = parse_request(options).unwrap_err();
        assert!(error.contains(expected), "{options}: {error}");
    }
}

#[test]
fn a_line_wins_over_what_is_typed_and_that_over_variables() {
    let variables = "SBATCH_PARTITION=slurm SBATCH_TIMELIMIT=1 SBATCH_MEM_PER_CPU=1 \
                     BANYAN_DEFAULT_TIME=2 BANYAN_DEFAULT_EXCLUSIVE=yes BANYAN_DEFAULT_NICE=3";
    let minutes = |count: u64| TimeLimit::Of(Duration::from_secs(60 * count));
    let spec = |options: &str, line| job(&format!("{variables} {options}"), line).unwrap().spec;

    let from_variables = spec("submit true", json!({}));
    assert_eq!(
        (from_variables.partitions, from_variables.time_limit),
        (vec!["slurm".into()], minutes(2))
    );
    assert_eq!(
        (
            from_variables.request.memory,
            from_variables.request.sharing
        ),
        (Memory::PerCpu(1), Sharing::Exclusive)
    );

    let from_options = spec("submit -t 3 --mem 0 --overlap --nice -- -x", json!({}));
    assert_eq!(
        (
            from_options.time_limit,
            from_options.nice,
            from_options.name
        ),
        (minutes(3), 100, "-x".into())
    );
    assert_eq!(
        (from_options.request.memory, from_options.request.sharing),
        (Memory::All, Sharing::Overlap)
    );

    let line = json!({
        "command": ["echo", 1], "time": 4.0, "partition": ["a", "b"], "exclusive": false,
        "nice": null, "requeue": false,
    });
    let from_line = spec("submit -t 3 --requeue --wrap false", line);
    assert_eq!(
        (
            from_line.time_limit,
            from_line.nice,
            from_line.partitions.len()
        ),
        (minutes(4), 0, 2)
    );
    assert_eq!(from_line.process.command, ["echo", "1"]);
    assert_eq!(from_line.request.sharing, Sharing::Shared);
    assert_eq!(from_line.kind, JobKind::Background { requeue: false });

    assert!(
        spec("SLURM_JOB_ID=1 submit true", json!({}))
            .partitions
            .is_empty()
    );
}

#[test]
fn slurms_spellings_of_on_off_and_unlimited_are_read() {
    let spec = |typed: &str| job(&format!("{typed} true"), json!({})).unwrap().spec;
    for (value, sharing) in [
        ("", Sharing::Exclusive),
        ("2", Sharing::Exclusive),
        ("0", Sharing::Shared),
    ] {
        assert_eq!(
            spec(&format!("SBATCH_EXCLUSIVE={value} submit"))
                .request
                .sharing,
            sharing
        );
    }
    assert!(
        spec("SBATCH_OVERCOMMIT= submit")
            .request
            .refinements
            .overcommits
    );
    assert_eq!(
        spec("SBATCH_NO_KILL= submit").resilience,
        spec("submit -k").resilience
    );
    assert_ne!(spec("submit").resilience, spec("submit -k").resilience);
    assert_eq!(
        spec("SBATCH_NO_KILL=1 submit --no-kill=off").resilience,
        spec("submit").resilience
    );
    assert_eq!(spec("submit -t -1").time_limit, TimeLimit::Unlimited);
}

#[test]
fn a_job_without_new_options_needs_no_new_cluster_version() {
    let version = |options| {
        job(&format!("submit {options} true"), json!({}))
            .unwrap()
            .spec
            .version()
    };
    for options in [
        "",
        "-A a --hint nomultithread -m cyclic:block --tmp 0 -x r[1-2]n[1-2]",
    ] {
        assert_eq!(version(options), ClusterVersion::V1, "{options}");
    }
    for options in [
        "-O",
        "-s",
        "-I",
        "-o %r",
        "-m block:cyclic",
        "--exclusive=user",
    ] {
        assert_eq!(version(options), ClusterVersion::V2, "{options}");
    }
}

#[test]
fn a_bad_default_names_its_variable_unless_it_is_overridden() {
    for variable in [
        "BANYAN_DEFAULT_TIME",
        "SBATCH_TIMELIMIT",
        "BANYAN_DEFAULT_HOLD",
    ] {
        let error = job(&format!("{variable}=soon submit true"), json!({})).unwrap_err();
        assert!(
            error.contains(variable) && error.contains("soon"),
            "{error}"
        );
    }
    assert!(job("BANYAN_DEFAULT_TIME=soon submit -t 1 true", json!({})).is_ok());
}

#[test]
fn an_update_holds_only_what_was_typed() {
    let command = UpdateOptions::augment_args(Command::new("update"));
    let matches = command.get_matches_from([
        "update",
        "--nice",
        "-5",
        "--mem-per-cpu",
        "1G",
        "-N",
        "4",
        "-n",
        "2",
        "-w",
        "",
    ]);
    let expected = JobUpdate {
        nice: Some(-5),
        memory: Some(Memory::PerCpu(1024)),
        nodes: Some((4, None)),
        tasks: Some(2),
        hosts: Some(String::new()),
        ..JobUpdate::default()
    };
    assert_eq!(
        UpdateOptions::from_arg_matches(&matches)
            .unwrap()
            .to_update(),
        Ok(expected)
    );
}

fn parse_run(options: &str) -> Result<Submission, String> {
    let words = shlex::split(&format!("{options} true")).unwrap();
    let mut parser = OptionParser::<JobOptions>::default();
    let layer = parser.layer_from_words(&words)?;
    let options = parser.parse(&Layer::default(), &layer)?;
    Ok(options.into_submission(JobKind::Foreground, FRONTEND)?)
}

#[test]
fn a_stream_is_refused_if_its_output_would_be_lost() {
    for (options, expected) in [
        ("-o 1", "no rank 1"),
        ("-N 2 -o 2", "no rank 2"),
        ("-N 1-2 --ntasks-per-node 2 -e 4", "no rank 4"),
        ("-w n[1-3] -i 3", "no rank 3"),
    ] {
        let error = parse_run(options).unwrap_err();
        assert!(error.contains(expected), "{options}: {error}");
    }
    for options in [
        "-N 1-2 --ntasks-per-node 2 -e 3",
        "-w n[1-3] -i 2",
        "-G 4 -o 3",
        "-o file -e 0",
        "-o none -e all",
        "-o 0 -e all",
    ] {
        assert!(parse_run(options).is_ok(), "{options}");
    }
}

#[test]
fn batch_takes_no_default_for_an_option_that_it_refuses() {
    let matches = BatchArgs::augment_args(Command::new("batch")).get_matches_from(["batch"]);
    let typed = CommandLine::<BatchArgs>::from_arg_matches(&matches).unwrap();
    let variables =
        ["LABEL", "PTY", "HOLD"].map(|name| (format!("BANYAN_DEFAULT_{name}"), "1".into()));
    let resolved = typed.resolve_with_variables(&variables.into(), FRONTEND.warn);
    let layer = resolved.unwrap().layer;
    assert_eq!(
        ["label", "pty", "hold"].map(|id| layer.has(id)),
        [false, false, true]
    );
}
