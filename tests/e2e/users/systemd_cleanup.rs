//! What systemd clears away on a node, and the directories of running jobs.

use banyan_tests::{Cluster, ClusterPlan, RunCaptured};

use super::ADA;

/// What logind does when a user's last session ends, to the cluster's `shm` alone.
fn log_out(cluster: &Cluster, uid: u32) {
    let python = format!(
        "import ctypes, glob
library = glob.glob('/usr/lib*/*/systemd/libsystemd-shared-*.so') + glob.glob('/usr/lib*/systemd/libsystemd-shared-*.so')
ctypes.CDLL(library[0]).clean_ipc_by_uid({uid})"
    );
    let script = r#"mount --bind shm /dev/shm && { umount -q /dev/mqueue; exec python3 -c "$0"; }"#;
    let mut unshare = cluster.command("unshare");
    unshare.args(["--mount", "--ipc", "sh", "-c", script, &python]);
    unshare.run().ok();
}

fn plan() -> ClusterPlan {
    Cluster::plan(1).fresh()
}

#[test]
fn logging_out_leaves_a_job_its_directory_of_shared_memory() {
    let Some(cluster) = plan().start_for_users() else {
        return;
    };
    cluster.script(
        "task",
        "cd $OMPI_MCA_btl_sm_backing_directory && touch old && echo ready
        until [ ! -e old ]; do sleep 0.02; done; until [ -e $OLDPWD/go ]; do sleep 0.02; done; touch new",
    );
    for command in ["banyan run ./task", "banyan alloc banyan run ./task"] {
        let run = ADA.command(&cluster, "sh").args(["-c", command]).start();
        run.await_stdout("ready", 1);
        log_out(&cluster, ADA.uid);
        cluster.write("go", "");
        run.finish().ok();
        assert_eq!(cluster.shell("rm go; ls shm").ok(), "");
    }
}

#[test]
fn the_ageing_of_tmp_spares_the_directory_of_a_running_instance() {
    let cluster = plan().start();
    let rule = format!("d {} - - - 0", cluster.path("tmp").display());
    cluster.write("age.conf", rule);
    cluster.script(
        "task",
        "touch tmp/old; systemd-tmpfiles --clean $PWD/age.conf; [ ! -e tmp/old ] && banyan run echo whole",
    );
    for command in ["alloc ./task", "start ./task"] {
        assert_eq!(cluster.run(command).ok(), "whole\n", "{command}");
    }
}
