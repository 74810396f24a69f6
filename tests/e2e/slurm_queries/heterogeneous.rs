//! The ids of heterogeneous jobs, and the fields of the options for placement and mail.

use banyan_tests::Cluster;

use super::{assert_error, output, start};

#[test]
fn an_offset_names_a_component_and_never_another_job() {
    let cluster = start(Cluster::plan(2));
    output(
        &cluster,
        "sbatch -H -n1 --wrap true : -n2; sbatch -H --contiguous --switches=1@2:00 -s --wrap true",
    );
    assert_eq!(
        output(&cluster, "squeue -hSi -j1 -o '%i %A'; squeue -hj 1+1 -o %i"),
        "1+0 1\n1+1 2\n1+1\n"
    );
    assert_eq!(
        output(&cluster, "sacct -nPX -j1 -o jobid,jobidraw"),
        "1+0|1\n1+1|2\n"
    );
    assert_eq!(output(&cluster, "squeue -hj 1+1 -o %r"), "JobHeldUser\n");
    let record = output(&cluster, "scontrol show job 1+1");
    assert!(
        record.starts_with("JobId=2 HetJobId=1 HetJobOffset=1 JobName=")
            && record.contains("HetJobIdSet=1-2")
    );
    assert_error(
        &cluster,
        "scontrol show job 1+2",
        "slurm_load_jobs error: Invalid job id",
    );
    output(
        &cluster,
        "scancel 1+2 2+1 2+0; scontrol update job=3 MailType=END,FAIL MailUser=ada@example.org",
    );
    assert_eq!(output(&cluster, "squeue -hSi -o %i"), "1+0\n1+1\n3\n");
    let record = output(&cluster, "scontrol show job 3");
    for needle in [
        "OverSubscribe=YES Contiguous=1",
        "Switches=1@00:02:00",
        "MailUser=ada@example.org MailType=END,FAIL",
    ] {
        assert!(record.contains(needle), "{record}");
    }
    assert_eq!(output(&cluster, "scancel 1+1; squeue -ho %i"), "3\n");
}
