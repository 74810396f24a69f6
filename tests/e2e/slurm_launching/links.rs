//! The links that make the binary Slurm's commands, and their place on PATH.

use banyan_tests::{Cluster, RunCaptured, Sandbox};

use super::Site;

/// Puts a stand-in for a real Slurm's `srun` and `scontrol` on PATH.
fn with_other_slurm(sandbox: &Sandbox) {
    sandbox.script("bin/srun", "echo other");
    sandbox.script("bin/scontrol", "echo '   MinCPUsNode=1 MinMemoryNode=123M'");
}

#[test]
fn link_writes_every_command_and_replaces_no_other_program() {
    let sandbox = Sandbox::default();
    (0..2).for_each(|_| _ = sandbox.run("slurm link new/links").ok());
    assert_eq!(
        sandbox.shell("ls new/links | xargs").ok(),
        "sacct sacctmgr salloc sattach sbatch sbcast scancel scontrol seff sinfo sprio squeue sreport srun sshare sstat\n"
    );
    assert!(
        sandbox
            .shell("new/links/srun --version")
            .ok()
            .starts_with("slurm 2")
    );
    with_other_slurm(&sandbox);
    sandbox
        .run("slurm link bin")
        .fails(1, &["is another program"]);
    assert!(!sandbox.path("bin/sbatch").exists());
    sandbox.run("slurm link").fails(2, &["DIR"]);
}

#[test]
fn under_start_they_come_last_unless_asked_for() {
    let sandbox = Sandbox::default();
    with_other_slurm(&sandbox);
    assert_eq!(sandbox.run("start srun echo own").ok(), "other\n");
    assert_eq!(sandbox.run("start --slurm srun echo own").ok(), "own\n");
    let alone = "PATH=/none $(command -v banyan) start srun /bin/echo own";
    assert_eq!(sandbox.shell(alone).ok(), "own\n");
    (0..2).for_each(|_| _ = sandbox.run("start --slurm --state-dir kept srun true").ok());
}

#[test]
fn under_start_inside_another_clusters_job_they_ignore_its_variables() {
    let sandbox = Sandbox::default();
    let outer = "SLURM_JOB_ID=777 SLURM_NTASKS=777 SLURM_PARTITION=other SBATCH_PARTITION=other";
    let work = "srun printenv SLURM_NTASKS; sbatch -W -o out --wrap \"srun echo step\"; cat out";
    let said = sandbox
        .shell(&format!("{outer} banyan start --slurm sh -c '{work}'"))
        .ok();
    assert_eq!(said, "1\nSubmitted batch job 779\nstep\n");
}

#[test]
fn under_start_inside_a_job_its_id_names_no_job_of_the_new_instance() {
    let sandbox = Sandbox::default();
    sandbox.script(
        "work",
        r#"banyan submit -H true >/dev/null; id=$SLURM_JOB_ID
        for line in "scancel $id" "squeue -j $id" "scontrol release $id" "sacct -j $id.batch" "sattach $id.0" \
            "srun --jobid $id true"; do
            banyan slurm $line 2>&1 | grep -c 'belongs to another cluster'
        done | xargs
        banyan slurm squeue -ho %r"#,
    );
    // Job 1.0 of a `batch` job has the second pair.
    for (slurm, own) in [("1", "1"), ("1000000000000000001", "1.0")] {
        let line = format!("SLURM_JOB_ID={slurm} BANYAN_JOB_ID={own} banyan start ./work");
        assert_eq!(sandbox.shell(&line).ok(), "1 1 1 1 1 1\nJobHeldUser\n");
    }
}

#[test]
fn in_a_job_they_come_first_on_every_node() {
    let cluster = Cluster::up(2);
    with_other_slurm(&cluster);
    let own = r#"[ "$(command -v srun)" = "${BANYAN_HOSTFILE%/*}/bin/srun" ] && echo "$PATH" | grep -o /bin: | wc -l"#;
    cluster.script("own", own);
    let found = cluster
        .run("alloc -N 2 sh -c './own; srun ./own'")
        .sorted_lines();
    // The first node's directory is replaced, and not left on the other node's PATH.
    assert_eq!(found, vec![found[0].clone(); 3]);
}

#[test]
fn start_asks_the_real_slurm_for_its_memory() {
    let sandbox = Sandbox::default();
    with_other_slurm(&sandbox);
    sandbox.run("slurm link links").ok();
    // Hydra plays the part of srun.
    let task = "unset MPI_LOCALNRANKS; export SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=1 SLURMD_NODENAME=s1
        PATH=$PWD/links:$PATH exec banyan start banyan nodes --json";
    let mut launcher = sandbox.command("mpiexec.hydra");
    let nodes = launcher.args(["-n", "1", "sh", "-c", task]).run().json();
    assert_eq!(nodes[0]["memory_mib"], 123);
}

#[test]
fn the_package_has_a_link_for_each_command_and_needs_the_binarys_package() {
    let site = Site::start(Cluster::plan(1));
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/package-slurm");
    site.sh(&format!(
        "{script} deb bin/banyan . && dpkg-deb -x banyan-slurm_*.deb root"
    ))
    .ok();
    let fields = site
        .sh("dpkg-deb -f banyan-slurm_*.deb Depends Conflicts")
        .ok();
    assert_eq!(fields, "Depends: banyan\nConflicts: slurm-client\n");
    let installed =
        "cp -P bin/banyan root/usr/bin && ls root/usr/bin | wc -l && root/usr/bin/srun echo ran";
    assert_eq!(site.sh(installed).ok(), "17\nran\n");
}
