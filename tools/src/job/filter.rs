//! The options that choose jobs, for `jobs` and `cancel`.

use banyan_api::message::JobFilter;
use banyan_api::view::JobInfo;
use banyan_sched::{JobSelector, JobState};
use clap::Args;

use crate::console;

/// Each state with Slurm's abbreviation for it.
const STATES: [(JobState, &str); 9] = [
    (JobState::Pending, "pd"),
    (JobState::Starting, "cf"),
    (JobState::Running, "r"),
    (JobState::Completed, "cd"),
    (JobState::Failed, "f"),
    (JobState::Cancelled, "ca"),
    (JobState::Timeout, "to"),
    (JobState::Suspended, "s"),
    (JobState::Preempted, "pr"),
];

/// This type alias makes clap parse one word into a list, because `all` stands for several states.
type States = Vec<JobState>;

#[derive(Args, Clone)]
pub struct FilterOptions {
    /// Only the jobs of these users, by name or uid
    #[arg(short, long, value_name = "USER,...", value_delimiter = ',')]
    user: Vec<String>,
    /// Only your jobs
    #[arg(long)]
    me: bool,
    /// Only jobs in these states, such as pending,running or PD,R
    #[arg(short = 't', long, alias = "states", value_name = "STATE,...")]
    #[arg(value_delimiter = ',', value_parser = states)]
    state: Vec<States>,
    /// Only jobs with these names
    #[arg(short, long, alias = "jobname", value_name = "NAME,...")]
    name: Vec<String>,
    /// Only jobs of these partitions
    #[arg(short, long, value_name = "NAME,...", value_delimiter = ',')]
    partition: Vec<String>,
    /// Only jobs of these accounts
    #[arg(short = 'A', long, value_name = "NAME,...", value_delimiter = ',')]
    account: Vec<String>,
    /// Only jobs with these qualities of service
    #[arg(short, long, value_name = "NAME,...", value_delimiter = ',')]
    qos: Vec<String>,
}

fn states(word: &str) -> Result<States, String> {
    let word = word.trim().to_ascii_lowercase();
    let is_match = |&(state, short): &(JobState, &str)| {
        ["all", short, &console::json_name(state)].contains(&word.as_str())
    };
    let states = States::from_iter(STATES.into_iter().filter(is_match).map(|(state, _)| state));
    if states.is_empty() {
        let words = STATES.map(|(state, _)| console::json_name(state));
        return Err(format!("use {} or all", words.join(", ")));
    }
    Ok(states)
}

impl FilterOptions {
    /// Whether no filter option was given.
    pub fn is_empty(&self) -> bool {
        let lists = [
            &self.user,
            &self.name,
            &self.partition,
            &self.account,
            &self.qos,
        ];
        !self.me && self.state.is_empty() && lists.iter().all(|list| list.is_empty())
    }

    /// Whether the job passes `-A` and `-q`, in any letter case. The agent's filter lacks these.
    pub fn matches_labels(&self, JobInfo { labels, .. }: &JobInfo) -> bool {
        let matches = |wanted: &[String], label: &Option<String>| {
            let is_label =
                |text: &String| label.iter().any(|label| label.eq_ignore_ascii_case(text));
            wanted.is_empty() || wanted.iter().any(is_label)
        };
        matches(&self.account, &labels.account) && matches(&self.qos, &labels.qos)
    }

    /// Builds the filter for the agent. `named` are the job ids on the command line.
    pub fn into_filter(mut self, named: Vec<JobSelector>) -> JobFilter {
        if self.me {
            let uid = nix::unistd::geteuid().as_raw();
            let name = console::user_name(uid).unwrap_or(uid.to_string());
            self.user.push(name);
        }
        // A job's name may itself contain a comma, so the unsplit value counts as a name too.
        let names = (self.name.iter()).flat_map(|list| list.split(',').chain([list.as_str()]));
        // A leader of release 0.1 cannot read a list that has the later states.
        let states = self.state.concat();
        let all = STATES.iter().all(|(state, _)| states.contains(state));
        JobFilter {
            all,
            users: self.user,
            states: if all { Vec::new() } else { states },
            names: names.map(str::to_owned).collect(),
            partitions: self.partition,
            ..JobFilter::named(named)
        }
    }
}
