//! `srun`.

use std::ffi::{OsStr, OsString};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use banyan_api::Client;
use banyan_api::message::ErrorKind;
use banyan_jobspec::{CommandLine, Layer, RunArgs, values};
use banyan_protocol::slurm::{ID_OFFSET, OFFSET_OF_SRUN};
use banyan_protocol::task_exit::{ALL_EXITS, FAILED_EXITS, REPORTED_EXITS};
use banyan_sched::{Submission, hostlist};

use super::reporter::SlurmReporter;
use super::translate::{Given, OwnOptions, Translator};
use super::{Program, Target, errors, find_target, heterogeneous, launchers, shell};
use crate::failure::{Failure, Outcome};
use crate::run::{MultiProg, Reporter};
use crate::runtime::block_on;
use crate::slurm::getopt::Arguments;
use crate::subinstance::{self, StepDefaults, StepJob};
use crate::{choose_instances, console, run};

/// The variables that `--preserve-env` passes on.
const PRESERVED_VARIABLES: [&str; 4] = [
    "SLURM_JOB_NUM_NODES",
    "SLURM_NNODES",
    "SLURM_NPROCS",
    "SLURM_NTASKS",
];

/// Runs `srun`.
pub fn main(words: Vec<OsString>) -> Outcome {
    let Some((arguments, mut later)) =
        Program::Srun.parse_command_line::<RunArgs>(words.clone())?
    else {
        return Ok(());
    };
    if later.last().unwrap_or(&arguments).operands.is_empty() {
        return Err(Failure::new("No command given to execute."));
    }
    let target = find_target(super::last_value(&arguments, "jobid"))?;
    heterogeneous::carry_options_over(&arguments, &mut later)?;
    let mut launch = Launch::read(arguments, &target)?;
    for part in later {
        let part = Launch::read(part, &target)?;
        // A later part has the options of all parts before it.
        (launch.own, launch.wait) = (part.own, part.wait);
        launch.parts.extend(part.parts);
    }
    let inside = match &target {
        Target::Job(job) => Some(job.clone()),
        Target::NewJob | Target::EnclosingJob => None,
    };
    let instances = choose_instances(None, false, inside, target == Target::NewJob)?;
    block_on(async {
        let job = match target {
            Target::NewJob => None,
            _ => (StepJob::find(&instances).await)
                .map_err(|failure| unknown_job(&target, failure))?,
        };
        let step_of = job.is_some().then(|| instances.default_job().to_string());
        let reporter = SlurmReporter::new(Program::Srun, step_of, launch.own.has("quiet"));
        let reporter = reporter.with_wait(launch.wait);
        let run = async |client| launch.run(client, job.as_ref(), words, reporter).await;
        instances.in_default(run).await
    })
}

/// The options of one `srun`, from all sources.
struct Launch {
    /// The options of each part of `srun A : B`, or of the only one.
    parts: Vec<CommandLine<RunArgs>>,
    own: OwnOptions,
    step_defaults: StepDefaults,
    /// Whether the command is a daemon of an `mpirun`.
    is_mpirun: bool,
    /// The command as it was typed.
    operands: Vec<OsString>,
    multi_prog: Option<MultiProg>,
    /// How long the other tasks may run after the first has exited.
    wait: Option<Duration>,
}

impl Launch {
    fn read(Arguments { options, operands }: Arguments, target: &Target) -> Outcome<Self> {
        let is_step = *target != Target::NewJob;
        let mut translator = Translator::<RunArgs>::new(Program::Srun, is_step);
        let mut defaults = translator.layer(vec![("input", Some("all".into()))], "")?;
        if !super::has_foreign_variables() {
            defaults = translator.with_variables(defaults)?;
        }
        let mut typed = translator.layer(options, "")?;
        if !typed.has("nodelist") && !typed.has("nodefile") {
            let from_file = translator.layer(host_file_options(), "")?;
            typed = translator.parser.merge(typed, from_file);
        }
        let wait = translator.own.get("wait").map_or(Ok(None), parse_wait)?;

        let (mut command, mut multi_prog) = (operands.clone(), None);
        if translator.own.has("multi-prog") {
            let path = Path::new(&operands[0]);
            let file = multi_prog.insert(MultiProg::read(path)?);
            let name = path.file_name().map(|name| ("job-name", Some(name.into())));
            let tasks = (file.task_count()).map(|count| ("ntasks", Some(count.to_string().into())));
            let implied = translator.layer(name.into_iter().chain(tasks).collect(), "")?;
            defaults = translator.parser.merge(implied, defaults);
            command = file.command(&operands[1..]);
        }
        let (mut command_line, own) = translator.finish(typed, defaults, &command)?;
        let is_mpirun = is_step
            && operands
                .first()
                .is_some_and(|program| launchers::is_daemon(program));
        if is_mpirun {
            launchers::place_daemons(&mut command_line);
        }
        let step_defaults = match is_mpirun || (own.has("external-launcher") && is_step) {
            true => launchers::make_launcher(&mut command_line),
            false => StepDefaults::Variables,
        };
        if let Some(position) = own.get("relative") {
            start_at(position, &mut command_line, target)?;
        }
        Ok(Self {
            parts: vec![command_line],
            own,
            step_defaults,
            is_mpirun,
            operands,
            multi_prog,
            wait,
        })
    }

    /// Runs the tasks, as a step if `job` is given. `words` is the whole command line.
    async fn run(
        self,
        mut client: Client,
        job: Option<&StepJob>,
        words: Vec<OsString>,
        mut reporter: SlurmReporter,
    ) -> Outcome {
        let step = job.map(|job| (job, self.step_defaults));
        let prepared = run::prepare(&mut client, self.parts, step).await;
        let mut prepared = prepared.map_err(|failure| reporter.refused(failure))?;
        if !prepared.submission.components.is_empty() {
            heterogeneous::make_allocation(&mut prepared, words)?;
            return match prepared.is_test {
                true => super::print_dry_run(client, prepared.submission).await,
                false => prepared.run(client, &mut reporter).await,
            };
        }
        if let Some(file) = self.multi_prog {
            file.apply(&mut prepared.submission.spec)?;
        }
        if self.is_mpirun {
            launchers::adapt_to_mpirun(&mut client, &mut prepared.submission.spec).await?;
        }
        add_variables(
            &mut prepared.submission,
            &prepared.options,
            &self.own,
            job.is_some(),
        );
        let spec = &mut prepared.submission.spec;
        let exits = self.wait.map_or(FAILED_EXITS, |_| ALL_EXITS);
        (spec.process.variables).push((REPORTED_EXITS.into(), exits.into()));
        if job.is_none() {
            shell::allow_steps(spec);
        }
        if prepared.is_test {
            return super::print_dry_run(client, prepared.submission).await;
        }
        run_local_script(&self.own, "prolog", &self.operands);
        let outcome = prepared.run(client, &mut reporter).await;
        run_local_script(&self.own, "epilog", &self.operands);
        outcome
    }
}

/// Reads the value of `--wait`, in which 0 means no limit.
fn parse_wait(value: &OsStr) -> Outcome<Option<Duration>> {
    match value.to_str().and_then(|text| text.parse::<u32>().ok()) {
        Some(seconds) => Ok((seconds > 0).then(|| Duration::from_secs(seconds.into()))),
        None => Err(errors::invalid(format!(
            "--wait takes a number of seconds, and not {value:?}"
        ))),
    }
}

fn unknown_job(target: &Target, failure: Failure) -> Failure {
    let Target::Job(job) = target else {
        return failure;
    };
    let explanation = match failure.call_error.and_then(|error| error.kind()) {
        Some(ErrorKind::NotFound) => "Invalid job id specified".into(),
        _ => failure.message.unwrap_or_default(),
    };
    Failure::new(format!(
        "Unable to confirm allocation for job {job}: {explanation}"
    ))
    .with_status(errors::status_of_errors())
}

/// The options that `SLURM_HOSTFILE` stands for.
fn host_file_options() -> Vec<Given> {
    let Some(file) = std::env::var_os("SLURM_HOSTFILE").filter(|file| !file.is_empty()) else {
        return Vec::new();
    };
    vec![
        ("nodelist", Some(Path::new(".").join(file).into())),
        ("distribution", Some("arbitrary".into())),
    ]
}

/// `--relative`: names the step's nodes, which are the job's from `position` on.
fn start_at(position: &OsStr, command_line: &mut CommandLine<RunArgs>, target: &Target) -> Outcome {
    let nodes = std::env::var("SLURM_JOB_NODELIST").ok();
    let nodes = nodes.filter(|_| *target == Target::EnclosingJob);
    let nodes = nodes.ok_or_else(|| Failure::new("--relative works only inside a job"))?;
    let nodes = hostlist::expand(&nodes)?;
    if ["nodelist", "exclude"]
        .iter()
        .any(|id| command_line.layer().has(id))
    {
        return Err(Failure::new("--relative cannot be combined with -w or -x"));
    }
    let position = position.to_str().and_then(|text| text.parse().ok());
    let Some(position) = position.filter(|&position: &usize| position < nodes.len()) else {
        let last = nodes.len().saturating_sub(1);
        return Err(Failure::new(format!(
            "--relative takes a number from 0 to {last}"
        )));
    };
    let limit = |id| Some(values::node_range(command_line.layer().text(id)?).ok()?.0 as usize);
    let count = [limit("nodes"), limit("ntasks")]
        .into_iter()
        .flatten()
        .min();
    let chosen = Vec::from_iter(
        nodes
            .iter()
            .skip(position)
            .take(count.unwrap_or(usize::MAX)),
    );
    command_line.set("nodes", [chosen.len().to_string()]);
    command_line.set(
        "nodelist",
        [hostlist::fold(chosen.into_iter().map(String::as_str))],
    );
    Ok(())
}

/// Adds the variables that only `srun` gives its tasks. `options` are the merged native options.
fn add_variables(submission: &mut Submission, options: &Layer, own: &OwnOptions, is_step: bool) {
    if !is_step {
        super::export_slurm_variables(submission);
        subinstance::add_submit_variables(submission, options);
        // An offset makes the keepers set Slurm's variables. An instance inside a job adds its own.
        (submission.spec.process.variables).push((ID_OFFSET.into(), OFFSET_OF_SRUN.into()));
        (submission.inherited.environment).retain(|(name, _)| name != "HOSTNAME");
        return;
    }
    super::export_slurm_settings(submission);
    if own.has("preserve-env") {
        let current = |name: &str| Some((name.into(), std::env::var(name).ok()?.into()));
        (submission.spec.process.variables)
            .extend(PRESERVED_VARIABLES.into_iter().filter_map(current));
    }
}

/// Runs the program of `--prolog` or `--epilog`. As in Slurm, its failure does not affect the tasks.
fn run_local_script(own: &OwnOptions, option: &str, command: &[OsString]) {
    let program = own.get(option);
    if let Some(program) = program.filter(|name| !name.eq_ignore_ascii_case("none"))
        && let Err(error) = Command::new(program).args(command).status()
    {
        console::warn(&format!(
            "cannot run the --{option} {}: {error}",
            program.display()
        ));
    }
}
