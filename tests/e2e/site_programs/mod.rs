//! Mail and burst buffers, through stand-ins for the site's programs, and the library that tells the time left.

mod burst_buffers;
mod mail;
mod yogrt;

use std::os::unix::ffi::OsStrExt;

use banyan_api::Client;
use banyan_api::message::{Change, Request, Response};
use banyan_sched::{JobSpec, Submission};
use banyan_tests::Cluster;

/// Applies `lines` as the instance's settings.
fn configure(cluster: &Cluster, lines: &str) {
    cluster.write("site.toml", lines);
    cluster.run("config apply site.toml").ok();
}

/// Submits a shell command through the API, which takes any text.
#[tokio::main(flavor = "current_thread")]
async fn submit(cluster: &Cluster, script: &str, edit: impl FnOnce(&mut JobSpec)) -> u64 {
    let mut job = <Submission>::default();
    job.spec.process.command = vec!["/bin/sh".into(), "-c".into(), script.into()];
    job.spec.process.directory = cluster.directory().as_os_str().as_bytes().into();
    edit(&mut job.spec);
    let request = Request::Change(Change::Submit(Box::new(job)));
    match Client::new(cluster.socket(cluster.leader()))
        .call(request)
        .await
        .unwrap()
    {
        Response::Submitted { id, .. } => id.0,
        other => panic!("{other:?}"),
    }
}
