//! Every option in Slurm's manual is translated, accepted or refused by name.

use banyan_tests::{Cluster, Sandbox};

use super::Site;

/// The long options in a command's `--help`.
fn options_in(help: &str) -> Vec<&str> {
    let words = help.split(|c: char| !(c.is_ascii_alphanumeric() || c == '-'));
    words
        .filter(|word| word.starts_with("--") && word.len() > 2)
        .collect()
}

#[test]
fn each_command_knows_every_option_of_the_installed_slurm() {
    /// Current releases have dropped these.
    const DROPPED: [&str; 2] = ["--power", "--slurmd_debug"];
    let (sandbox, network) = (Sandbox::default(), banyan_tests::Network::default());
    sandbox.write("slurm.conf", "ClusterName=test\nSlurmctldHost=localhost\n");
    for command in ["sbatch", "srun", "salloc", "sattach", "sbcast"] {
        let real = format!(
            "SLURM_CONF=slurm.conf {} {command} --help",
            network.wrapper().join(" ")
        );
        let (theirs, ours) = (
            sandbox.shell(&real).ok(),
            sandbox.run(&format!("slurm {command} --help")).ok(),
        );
        let (mut missing, known) = (options_in(&theirs), options_in(&ours));
        assert!(missing.len() > 5, "{theirs}");
        missing.retain(|option| !known.contains(option) && !DROPPED.contains(option));
        assert_eq!(missing, [""; 0], "{command}");
    }
}

#[test]
fn what_cannot_be_honoured_is_refused_by_name_and_queues_nothing() {
    let site = Site::start(Cluster::plan(1));
    site.write("job", "#!/bin/sh\n\n#SBATCH --spread-job\n");
    site.write("parts", "#!/bin/sh\n#SBATCH hetjob now\n");
    for (line, status, message) in [
        (
            "sbatch --network r --wrap true",
            255,
            "sbatch: error: --network is not supported",
        ),
        (
            "sbatch job",
            255,
            "job, line 3: --spread-job is not supported",
        ),
        ("sbatch parts", 255, "line 2: Invalid directive"),
        (
            "sbatch -n 1 : -n 1 --wrap true",
            1,
            "each component needs nodes of its own",
        ),
        (
            "srun --multi-prog a : b",
            255,
            "--multi-prog cannot be combined",
        ),
        (
            "SBATCH_CORE_SPEC=1 sbatch --wrap true",
            255,
            "SBATCH_CORE_SPEC: --core-spec is not",
        ),
        (
            "SALLOC_TIMELIMIT=x salloc true",
            255,
            "SALLOC_TIMELIMIT: invalid value",
        ),
        (
            "sbatch --kill-on-invalid-dep=no --wrap true",
            255,
            "--kill-on-invalid-dep=no is not",
        ),
        (
            "sbatch --requeue=expedite --wrap true",
            255,
            "--requeue=expedite is not",
        ),
        (
            "srun --tres-per-task=license/a=1 true",
            255,
            "--tres-per-task=license/a=1 is not",
        ),
        ("srun --mem-per true", 255, "is ambiguous"),
        (
            "sbatch -M other --wrap true",
            1,
            "the only cluster is banyan",
        ),
        ("srun --wait=soon true", 255, "--wait takes a number"),
    ] {
        let stderr = site.sh(line).exits(status).stderr;
        assert!(stderr.contains(message), "{line}: {stderr}");
    }
    assert_eq!(site.list("jobs --all").len(), 0);
}

/// The phrases are chosen by the wording of the instance's refusals.
#[test]
fn each_refusal_has_slurms_phrase() {
    let site = Site::start(Cluster::plan(1).cores(2).config("[licenses]\nfft = 1"));
    site.sh("scontrol create PartitionName=short Nodes=n0 MaxTime=1 &&
        scontrol create PartitionName=old Nodes=n0 State=DRAIN")
        .ok();
    let too_large = "Requested node configuration is not available";
    for (options, phrase) in [
        ("-p none", "Invalid partition name specified"),
        ("-w none", "Invalid node name specified"),
        ("-L other", "Invalid license specification"),
        ("-d afterok:99", "Job dependency problem"),
        ("-p old", "Required partition not available"),
        ("-p short -t 2", "Requested time limit is invalid"),
        ("-C fast", "Invalid feature specification"),
        ("-C fast -w n0", "Invalid feature specification"),
        ("-n 3", "More processors requested than permitted"),
        ("-c 3", too_large),
        ("-L fft:2", too_large),
    ] {
        for (command, action) in [
            (format!("sbatch {options} --wrap true"), "submission failed"),
            (format!("srun {options} true"), "allocate resources"),
        ] {
            let stderr = site.sh(&command).exits(1).stderr;
            let expected = format!("{action}: {phrase}");
            assert!(stderr.contains(&expected), "{command}: {stderr}");
        }
    }
    site.sh("sbatch -a 1-2 -n1 : -n1 --wrap true 2>&1 | grep 'Invalid job array specification'")
        .ok();
    for command in ["sbatch --wrap", "srun", "srun --test-only", "salloc"] {
        site.sh(&format!(
            "BANYAN_SOCKET=none {command} true 2>&1 | grep 'Unable to contact slurm controller'"
        ))
        .ok();
    }
}

#[test]
fn options_that_slurm_22_lacks_or_needs_a_database_for_work() {
    let site = Site::start(Cluster::plan(1));
    let variables = "echo $SLURM_JOB_ACCOUNT $SLURM_JOB_QOS $SLURM_CPUS_PER_TASK";
    site.write(
        "job",
        format!("#!/bin/sh\n#BANYAN --tolerate all\n#PBS -N x\n{variables}\n"),
    );
    let submitted = site
        .sh("sbatch -W -o out -M banyan -A lab -q long --tres-per-task=cpu=2 --mail-type=END job");
    let submitted = submitted.exits(0);
    assert_eq!(
        submitted.text(),
        "Submitted batch job 1 on cluster banyan\n"
    );
    assert!(submitted.stderr.contains("#PBS"), "{}", submitted.stderr);
    assert_eq!(site.run("show --json 1").json()["mail_type"], "END");
    assert_eq!(site.read("out"), "lab long 2\n");
    assert_eq!(site.run("show --json 1").json()["tolerate"], "all");
    assert_eq!(
        site.sh("sbatch --parsable --clusters=all -H job").ok(),
        "2;banyan\n"
    );
    assert_eq!(
        site.sh("echo 'printenv SLURM_JOB_NAME' | SHELL=/bin/sh salloc")
            .ok(),
        "interactive\n"
    );
}
