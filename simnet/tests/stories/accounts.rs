//! Limits hold and charges are true, whatever happens to nodes, leaders and links.

use banyan_sched::{AccountEdit, FailureCause, JobState, ResourceKind};
use banyan_simnet::{
    Config, InstanceIndex, Job, LimitOwner, Program, Sim, SimResult, Uid, millis, secs,
};

use crate::workers;

pub const MEMBER: Uid = 1001;
const PARENT: InstanceIndex = InstanceIndex(0);

/// An instance whose limits and charges are checked, and that looks at its budgets every second.
pub fn checked(nodes: usize) -> Config {
    let mut config = Config::new(nodes, 2);
    config.checks_accounting = true;
    config.settings.rules.priority.interval = secs(1);
    config
}

/// The edits that make [`MEMBER`] a member of the account `lab`, which has these limits. Times are in seconds.
pub fn lab(limits: &[(&str, u64)]) -> Vec<AccountEdit> {
    let limits = limits
        .iter()
        .map(|&(name, value)| (name.parse().unwrap(), Some(value)));
    vec![
        LimitOwner::Account("lab", None).edit(limits.collect()),
        LimitOwner::Member("lab", MEMBER).edit(Vec::new()),
    ]
}

fn boot_lab(nodes: usize, limits: &[(&str, u64)]) -> SimResult<Sim> {
    let mut sim = Sim::booted_with(checked(nodes))?;
    sim.edit_accounts(lab(limits))?;
    Ok(sim)
}

fn lasting(seconds: u64) -> Job {
    Job::of(Program::lasting(secs(seconds), 4))
}

/// Submits a job of [`MEMBER`], and waits until `tasks` tasks have ever started.
pub fn start(sim: &mut Sim, job: Job, tasks: usize) -> SimResult<banyan_sched::JobId> {
    let id = sim.as_user(MEMBER, |sim| sim.submit(job))?;
    sim.run_until(secs(5), "the tasks start", |sim| {
        sim.tasks_started() == tasks
    })?;
    Ok(id)
}

/// Audits the instance, and checks that the account has spent about this many CPU-seconds.
fn assert_spent(sim: &mut Sim, expected: f64) -> SimResult {
    sim.audit()?;
    let lab = sim
        .associations()?
        .into_iter()
        .find(|info| info.account == "lab");
    let spent = lab.unwrap().load.spent[ResourceKind::Cpus];
    assert!((spent - expected).abs() < 0.1, "{spent} is not {expected}");
    Ok(())
}

/// The node's last lines of output cannot be stored until it is back.
#[test]
fn a_job_that_ends_while_its_node_is_cut_off_pays_only_for_its_run() -> SimResult {
    let mut sim = boot_lab(5, &[])?;
    let node = workers(&sim)[0];
    start(&mut sim, lasting(2).on(&[node]), 1)?;
    sim.run_for(secs(1))?;
    sim.partition(&[node]);
    sim.run_for(secs(10))?;
    sim.heal();
    assert_spent(&mut sim, 2.0)
}

#[test]
fn prefilled_jobs_keep_to_their_limit_and_are_charged_across_a_failover() -> SimResult {
    let mut sim = boot_lab(4, &[("group_cpus", 6)])?;
    let burst = Job {
        array_size: Some(200),
        ..Job::of(Program::lasting(millis(10), 0))
    };
    sim.as_user(MEMBER, |sim| sim.submit(burst.on(&[3])))?;
    sim.run_until(secs(5), "half have started", |sim| {
        sim.tasks_started() >= 100
    })?;
    let leader = sim.expect_leader();
    sim.kill_agent(leader);
    sim.run_for(secs(3))?;
    sim.start(leader);
    sim.audit()
}

#[test]
fn a_job_without_a_time_limit_ends_with_its_budget() -> SimResult {
    let mut sim = boot_lab(1, &[("group_cpu_minutes", 3)])?;
    let id = start(&mut sim, lasting(100), 1)?;
    assert_eq!(sim.wait(id)?.state, JobState::Timeout);
    sim.audit()
}

/// A parent without cores that has the account `lab`, and a child of one node.
pub fn with_child(parent: Config, child: Config) -> SimResult<(Sim, InstanceIndex)> {
    let mut sim = Sim::booted_with(Config { cores: 0, ..parent })?;
    let child = sim.boot_instance(child)?;
    sim.accept_child(child)?;
    sim.edit_accounts(lab(&[]))?;
    sim.run_for(secs(1))?;
    Ok((sim, child))
}

/// Runs a job of 2 s in the child. The link is down from the job's first second for another 8 s.
pub fn end_while_the_link_is_down(sim: &mut Sim, child: InstanceIndex) -> SimResult {
    start(sim, lasting(2), 1)?;
    sim.run_for(secs(1))?;
    sim.isolate(child);
    sim.run_for(secs(8))?;
    sim.heal();
    Ok(())
}

#[test]
fn a_parent_charges_the_time_that_its_child_has_measured() -> SimResult {
    let (mut sim, child) = with_child(checked(1), checked(1))?;
    end_while_the_link_is_down(&mut sim, child)?;
    assert_spent(&mut sim, 2.0)
}

/// The parent hears of the second job's start and end at once, and its uptime has stood still meanwhile.
#[test]
fn a_job_that_runs_while_its_parent_is_down_is_charged_in_full() -> SimResult {
    let (mut sim, _) = with_child(
        checked(1),
        Config {
            cores: 1,
            ..checked(1)
        },
    )?;
    let pair = Job {
        array_size: Some(2),
        ..lasting(2)
    };
    start(&mut sim, pair, 1)?;
    sim.run_for(secs(1))?;
    sim.kill_agent(0);
    sim.run_for(secs(6))?;
    assert_eq!(sim.tasks_started(), 2);
    sim.start(0);
    assert_spent(&mut sim, 4.0)
}

#[test]
fn a_job_fails_if_the_only_child_gives_its_user_no_account() -> SimResult {
    let (mut sim, child) = with_child(checked(1), checked(1))?;
    sim.switch_to(child)
        .edit_accounts(vec![LimitOwner::Account("other", None).edit(Vec::new())])?;
    let info = sim
        .switch_to(PARENT)
        .as_user(MEMBER, |sim| sim.run(lasting(1)))?;
    assert_eq!(info.cause, Some(FailureCause::Launch));
    assert_spent(&mut sim, 0.0)
}
