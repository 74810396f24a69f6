//! Invitations, and the making and ending of links.

use banyan_tests::{Cluster, wait_until};
use serde_json::json;

use super::{await_idle, await_logs, instance, parent_with_two_children, three_levels};
use crate::GATED;

#[test]
fn instances_join_while_their_jobs_run() {
    let [parent, east, west] = [instance(1, 0), instance(2, 1), instance(1, 1)];
    let own = east.submit(&format!("-w n0 {GATED}"));
    await_logs(&east, own, "ready", 1);
    parent.accept_child("east", &east);
    parent.accept_child("west", &west);
    let brief = |listing: &str, keys: [&str; 3]| {
        json!(Vec::from_iter(
            parent
                .list(listing)
                .iter()
                .map(|entry| keys.map(|key| entry[key].clone()))
        ))
    };
    assert_eq!(
        brief("instance list", ["name", "state", "nodes"]),
        json!([["east", "up", 2], ["west", "up", 1]])
    );
    assert_eq!(
        brief("nodes", ["name", "state", "free_cores"]),
        json!([
            ["east/n0", "up", 0],
            ["east/n1", "up", 1],
            ["n0", "up", 0],
            ["west/n0", "up", 1]
        ])
    );
    assert_eq!(east.list("instance list --up")[0]["name"], "east");

    let wide = parent.submit("-N 3 printenv BANYAN_NODE");
    wait_until("its part to wait", || east.list("jobs").len() == 2);
    assert_eq!(parent.run(&format!("logs {wide}")).ok(), "");
    east.write("go", "");
    parent.run(&format!("wait {wide}")).ok();
    assert_eq!(
        parent.job(wide)["nodelist"],
        json!(["east/n0", "east/n1", "west/n0"])
    );
    assert_eq!(
        parent.run(&format!("logs {wide}")).sorted_lines(),
        ["east/n0", "east/n1", "west/n0"]
    );
    assert_eq!(east.run(&format!("logs {own}")).ok(), "ready\ndone\n");
}

#[test]
fn an_invitation_works_once_and_a_refusal_spends_none() {
    let [parent, east, west] = [(); 3].map(|()| instance(1, 1));
    let join = |child: &Cluster, token: &str, name| {
        child.run(&format!("instance join {token} --name {name}"))
    };
    let (first, second) = (parent.invite(), parent.invite());
    join(&east, &first, "east").ok();
    join(&west, &first, "west").fails(1, &["only once"]);
    join(&west, &second, "east").fails(1, &["name east is in use"]);
    join(&west, &second, "a/b").fails(1, &["a/b"]);
    join(&west, &second[..second.len() - 3], "west").fails(1, &["damaged"]);
    join(&east, &second, "again").fails(1, &["has a parent already"]);
    let brief = parent.run("instance invite --expires 1ms").ok();
    std::thread::sleep(std::time::Duration::from_millis(2));
    join(&west, &brief, "west").fails(1, &["expired"]);

    west.write(
        "mail",
        format!("\u{feff}{}\r\n{}\r\n\r\n", &second[..40], &second[40..]),
    );
    west.shell("banyan instance join - --name west < mail").ok();
    assert_eq!(parent.list("instance list").len(), 2);
}

#[test]
fn a_token_is_stale_once_its_instance_is_gone() {
    let (mut parent, child) = (instance(1, 0), instance(1, 1));
    let token = parent.invite();
    parent.kill(0);
    parent.wipe(0);
    parent.start_agent(0);
    parent.await_up(1);
    child
        .run(&format!("instance join {token} --name c"))
        .fails(1, &["stale"]);
    parent.accept_child("c", &child);
}

#[test]
fn a_cycle_is_refused() {
    let [top, mid, low] = three_levels();
    // The job follows the news of who is above.
    top.run("run -w mid/low/n0 true").ok();
    for parent in [&top, &mid, &low] {
        top.run(&format!("instance join {} --name top", parent.invite()))
            .fails(1, &["cycle"]);
    }
}

#[test]
fn a_parent_acts_as_root_only_where_a_child_says_so() {
    let wrapper = if nix::unistd::geteuid().is_root() {
        &[][..]
    } else {
        &["unshare", "--map-root-user"]
    };
    let as_root = || {
        Cluster::plan(1)
            .wrapper(wrapper.iter().copied())
            .fresh()
            .start()
    };
    let [parent, strict, lax] = [(); 3].map(|()| as_root());
    strict
        .run(&format!("instance join {} --name strict", parent.invite()))
        .ok();
    parent.accept_child("lax", &lax);
    assert_eq!(parent.run("run -w lax/n0 id -u").ok(), "0\n");
    for nodes in ["strict/n0", "lax/n0,strict/n0"] {
        let refused = parent
            .run(&format!("run -w {nodes} touch ran"))
            .exits(125)
            .stderr;
        assert!(
            refused.contains("strict: ") && refused.contains("--allow-root"),
            "{refused}"
        );
    }
    assert!(!parent.path("ran").exists());
    parent.run("submit --wait --array 1-20 true").ok();
}

#[test]
fn a_child_offers_only_the_partitions_that_it_names() {
    let partitions =
        "[[partition]]\nname = 'ours'\nnodes = 'n0'\n[[partition]]\nname = 'spare'\nnodes = 'n1'";
    let parent = Cluster::plan(1)
        .cores(0)
        .config("[[partition]]\nname = 'far'\nnodes = 'c/n[0-9]'")
        .fresh()
        .start();
    let child = Cluster::plan(2).config(partitions).fresh().start();
    let join = format!("instance join {} --name c --allow-root -p", parent.invite());
    child.run(&format!("{join} spar")).fails(1, &["spar"]);
    child.run(&format!("{join} spare")).ok();
    assert_eq!(parent.run("run -p far printenv BANYAN_NODE").ok(), "c/n1\n");
    parent.run("run -N 2 true").fails(1, &["2 nodes"]);
}

#[test]
fn leaving_lets_running_jobs_finish_unless_it_is_forced() {
    let [parent, east, west] = parent_with_two_children();
    let spared = parent.submit(&format!("-w east/n0 {GATED}"));
    let cut = parent.submit("-w west/n0 --no-requeue sh -c 'echo ready; exec sleep 600'");
    [spared, cut]
        .into_iter()
        .for_each(|id| await_logs(&parent, id, "ready", 1));

    assert!(
        east.run("instance leave")
            .exits(0)
            .stderr
            .contains("1 running job")
    );
    wait_until("the parent to hear", || {
        parent.list("instance list")[0]["leaving"] == true
    });
    parent.run("submit --wait --array 1-8 true").ok();
    assert_eq!(east.list("jobs --all").len(), 1);

    parent.run("instance drop west --force").ok();
    assert_eq!(parent.await_job_state(cut, "failed")["cause"], "node_lost");
    await_idle(&west);

    parent.write("go", "");
    parent.run(&format!("wait {spared}")).ok();
    wait_until("the links to end", || {
        parent.list("instance list").is_empty() && east.list("instance list --up").is_empty()
    });
    east.run("instance leave").fails(1, &["no parent"]);
    parent.run("instance drop east").fails(1, &["no child"]);
    parent.accept_child("east", &west);
    parent.run("run -N 2 true").ok();
}
