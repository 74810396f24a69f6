//! The options for the choice of nodes, for mail and for parts of a GPU.

use banyan_tests::{Cluster, wait_until};
use serde_json::json;

use super::Site;

#[test]
fn options_choose_the_nodes_and_do_not_reach_the_steps() {
    let config = "[[node]]\nnames = 'n[1,3]'\nfeatures = 'big'";
    let site = Site::start(Cluster::plan(4).cores(1).config(config));
    for (options, nodes) in [
        ("--prefer big -N 2", "n1 n3"),
        ("--contiguous -N 2 -x n1", "n2 n3"),
        ("-C 'big*2' -N 3 -x n0 -s --switches=4@0", "n1 n2 n3"),
    ] {
        let steps = "srun -n 1 true && banyan run -n 1 true && echo $(srun printenv SLURMD_NODENAME | sort)";
        assert_eq!(
            site.sh(&format!("salloc {options} sh -c '{steps}'"))
                .ok()
                .trim_end(),
            nodes
        );
    }
    site.write(
        "job",
        "#!/bin/sh\n#SBATCH --mail-type=begin\n#SBATCH --mail-type=end --mail-user=a@b.org\n",
    );
    let id = site
        .sh("SBATCH_REQ_SWITCH=2@5 sbatch --parsable -H job")
        .ok();
    let shown = |keys: &[&str]| {
        let job = site.run(&format!("show --json {id}")).json();
        json!(Vec::from_iter(keys.iter().map(|key| &job[key])))
    };
    assert_eq!(
        shown(&["mail_type", "mail_user", "switches"]),
        json!(["BEGIN,END", "a@b.org", "2@5m"])
    );
    site.run(&format!("update {id} --mail-type FAIL")).ok();
    assert_eq!(
        shown(&["mail_type", "mail_user"]),
        json!(["FAIL", "a@b.org"])
    );

    site.write("staged", "#!/bin/sh\n#BB capacity=1G\n");
    for (line, cause) in [
        ("sbatch staged", "has no burst buffer"),
        ("sbatch --bb pool=a job", "needs a size"),
        ("sbatch --bbf missing job", "cannot read --bbf"),
        ("SBATCH_RESERVATION=r sbatch job", "reservation \"r\""),
    ] {
        let refused = site.sh(line);
        assert!(
            refused.status != 0 && refused.stderr.contains(cause),
            "{line}: {}",
            refused.stderr
        );
    }
}

#[test]
fn jobs_with_shards_see_the_gpu_that_they_share() {
    let config = "[[node]]\nnames = 'n0'\ngpus = 2\ngres = 'shard:8'";
    let site = Site::start(Cluster::plan(1).cores(4).config(config));
    let hold = "printenv CUDA_VISIBLE_DEVICES; sleep 600";
    let gpus = [(1, 3), (2, 2), (3, 1)].map(|(id, shards)| {
        site.sh(&format!(
            "sbatch --gres shard:{shards} --wrap 'srun {hold}'"
        ))
        .ok();
        let output = || site.read(&format!("slurm-{id}.out"));
        wait_until("the step", || output().ends_with('\n'));
        output()
    });
    assert_eq!(gpus, ["0\n", "1\n", "0\n"]);
    site.sh("srun -I -G 1 true").exits(1);
    site.sh("srun --gres shard:5 true").exits(1);
}

#[test]
fn jobs_that_offer_to_share_a_core_run_on_it_together() {
    let config = "[[partition]]\nname = 'all'\nsharing = 'on_request:2'";
    let site = Site::start(Cluster::plan(1).cores(1).config(config));
    let cpus = "grep Cpus_allowed_list /proc/self/status";
    site.sh(&format!(
        "sbatch -s --mem 10 -o out --wrap 'srun {cpus}; sleep 600'"
    ))
    .ok();
    wait_until("the step", || site.read("out").ends_with('\n'));
    assert_eq!(
        site.sh(&format!("srun -s --mem 10 {cpus}")).ok(),
        site.read("out")
    );
    site.sh("srun -I --mem 10 true").exits(1);
}

#[test]
fn a_job_that_waits_for_close_nodes_says_so() {
    let config =
        "[[switch]]\nname = 'a'\nnodes = 'n[0-1]'\n[[switch]]\nname = 'b'\nnodes = 'n[2-3]'";
    let site = Site::start(Cluster::plan(4).cores(1).config(config));
    site.run("submit -N 2 -w n1,n2 sleep 1000").ok();
    for (option, reason) in [
        ("--contiguous", "free cores on consecutive nodes"),
        (
            "--switches 1@60",
            "free cores under 1 leaf switch, or on any nodes in 4m",
        ),
    ] {
        let id = site.run(&format!("submit -N 2 {option} true")).ok();
        wait_until(reason, || {
            site.run(&format!("show {id}")).ok().contains(reason)
        });
        site.run(&format!("cancel {id}")).ok();
    }
}
