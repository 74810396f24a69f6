//! `scontrol show config` and `scontrol ping`.

use std::time::Duration;

use banyan_api::Client;
use banyan_api::settings::Settings;
use banyan_api::view::ServiceInfo;
use banyan_jobspec::time_spec;
use banyan_sched::{MAX_ARRAY_SIZE, MAX_PER_NODE, Policy, PreemptionMode, QosInfo, Rules};

use crate::calls::default_at_version_1;
use crate::console;
use crate::failure::Outcome;
use crate::slurm::queries::accounts::TRES;
use crate::slurm::queries::cluster::{Cluster, MIN_JOB_AGE_SECONDS, failure_of};
use crate::slurm::queries::values::{self, Value};
use crate::slurm::queries::{preemption, sprio};
use crate::slurm::{VERSION, cluster_name};

/// The node that schedules jobs, as Slurm's controller does.
fn controller(services: &[ServiceInfo]) -> &str {
    let scheduler = services.iter().find(|service| service.name == "sched");
    scheduler.map_or("(null)", |service| &service.owner)
}

/// Slurm's settings, as far as Banyan has them or behaves as one of their values says.
fn configuration(settings: &Settings, controller: &str) -> Vec<(&'static str, String)> {
    let rules = &settings.rules;
    let scheduler = if rules.policy == Policy::Fcfs {
        "sched/builtin"
    } else {
        "sched/backfill"
    };
    let licenses = Vec::from_iter(
        rules
            .licenses
            .iter()
            .map(|(name, count)| format!("{name}:{count}")),
    );
    vec![
        ("AccountingStoreFlags", "job_comment".into()),
        ("ClusterName", cluster_name()),
        ("DefMemPerNode", "UNLIMITED".into()),
        ("DependencyParameters", "kill_invalid_depend".into()),
        ("EnforcePartLimits", "ANY".into()),
        ("FirstJobId", "1".into()),
        ("JobRequeue", "1".into()),
        ("KillWait", format!("{} sec", rules.kill_grace.as_secs())),
        (
            "Licenses",
            Value::or_null((!licenses.is_empty()).then(|| licenses.join(","))).to_string(),
        ),
        (
            "MailProg",
            Value::or_null(settings.mail_program.clone()).to_string(),
        ),
        ("MaxArraySize", MAX_ARRAY_SIZE.to_string()),
        ("MaxJobCount", rules.max_user_jobs.to_string()),
        ("MaxMemPerNode", "UNLIMITED".into()),
        ("MaxTasksPerNode", MAX_PER_NODE.to_string()),
        ("MinJobAge", format!("{MIN_JOB_AGE_SECONDS} sec")),
        (
            "ResumeTimeout",
            format!("{} sec", settings.reboot_timeout.as_secs()),
        ),
        ("SchedulerType", scheduler.into()),
        ("SelectType", "select/cons_tres".into()),
        ("SelectTypeParameters", "CR_CORE_MEMORY".into()),
        ("SlurmctldHost[0]", controller.into()),
        (
            "SlurmdTimeout",
            format!("{} sec", settings.node_grace.as_secs()),
        ),
        ("SLURM_VERSION", VERSION.into()),
        ("TreeWidth", settings.fanout.to_string()),
    ]
}

/// Slurm's settings for accounts, preemption and priority.
fn accounting_configuration(
    rules: &Rules,
    qos: &[QosInfo],
    has_accounts: bool,
) -> Vec<(&'static str, String)> {
    let (priority, weights) = (&rules.priority, sprio::weights(rules, qos));
    let enforced = if has_accounts {
        "associations,limits,qos,safe"
    } else {
        "none"
    };
    let takes_largest =
        (rules.partitions.iter()).any(|partition| partition.accounting.billing.takes_largest);
    let modes = rules
        .partitions
        .iter()
        .map(|partition| partition.preemption.mode);
    let (preempt_type, mode) = match modes.flatten().find(|&mode| mode != PreemptionMode::Off) {
        _ if qos.iter().any(|qos| !qos.preempts.is_empty()) => {
            ("qos", Some(PreemptionMode::Requeue))
        }
        Some(mode) => ("partition_prio", Some(mode)),
        None => ("none", None),
    };
    let points = |weight: f64| (weight.abs() as u64).to_string();
    vec![
        ("AccountingStorageEnforce", enforced.into()),
        (
            "AccountingStorageTRES",
            TRES.map(|(_, name, _)| name).join(","),
        ),
        // Tools read this to learn whether `sacct` and `sacctmgr` work.
        (
            "AccountingStorageType",
            "accounting_storage/slurmdbd".into(),
        ),
        ("PreemptMode", preemption::mode_name(mode)),
        ("PreemptType", format!("preempt/{preempt_type}")),
        ("PriorityCalcPeriod", values::duration(priority.interval)),
        (
            "PriorityDecayHalfLife",
            values::duration(priority.half_life.unwrap_or(Duration::ZERO)),
        ),
        (
            "PriorityFavorSmall",
            if weights.size < 0.0 { "Yes" } else { "No" }.into(),
        ),
        (
            "PriorityFlags",
            if takes_largest { "MAX_TRES" } else { "" }.into(),
        ),
        ("PriorityMaxAge", values::limit(priority.max_age)),
        ("PriorityType", "priority/multifactor".into()),
        ("PriorityUsageResetPeriod", "NONE".into()),
        ("PriorityWeightAge", points(weights.age)),
        ("PriorityWeightAssoc", "0".into()),
        ("PriorityWeightFairShare", points(weights.fair_share)),
        ("PriorityWeightJobSize", points(weights.size)),
        ("PriorityWeightPartition", points(weights.partition)),
        ("PriorityWeightQOS", points(weights.qos)),
    ]
}

/// Prints the settings, or the one of this name.
pub async fn show_config(cluster: &Cluster, name: Option<&str>) -> Outcome {
    let read = async |client: &mut Client| {
        let has_accounts = default_at_version_1(client.has_accounts().await)?;
        let (settings, qos) = (
            client.settings().await?,
            default_at_version_1(client.qos().await)?,
        );
        Ok((
            accounting_configuration(&settings.rules, &qos, has_accounts),
            settings,
            client.services().await?,
        ))
    };
    let (mut entries, settings, services) = cluster
        .call(read)
        .await
        .map_err(failure_of("slurm_load_ctl_conf"))?;
    let mut text = format!(
        "Configuration data as of {}\n",
        values::time(time_spec::now())
    );
    entries.extend(configuration(&settings, controller(&services)));
    entries.sort_by_key(|(key, _)| key.to_ascii_uppercase());
    for (key, value) in entries {
        if name.is_none_or(|name| name.eq_ignore_ascii_case(key)) {
            text += &format!("{key:23} = {value}\n");
        }
    }
    console::print(format!(
        "{text}\nSlurmctld(primary) at {} is UP\n",
        controller(&services)
    ))
}

/// Runs `scontrol ping`.
pub async fn ping(cluster: &Cluster) -> Outcome {
    let services = cluster.call(Client::services).await;
    console::print(match &services {
        Ok(services) => format!("Slurmctld(primary) at {} is UP\n", controller(services)),
        Err(_) => format!("Slurmctld(primary) at {} is DOWN\n", cluster_name()),
    })?;
    services.map(drop)
}
