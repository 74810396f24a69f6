//! The rows of the option table for the start of a job's tasks.

use std::ffi::OsString;
use std::path::PathBuf;

use banyan_sched::{Mpi, WarningSignal};
use bstr::BString;
use clap::builder::{BoolishValueParser, OsStringValueParser, TypedValueParser};

use crate::options::facets::Show::NoRow;
use crate::options::facets::Step::{Ignores, RunOnly};
use crate::options::facets::job_options;
use crate::process;
use crate::process::cpu_bind::CpuBind;
use crate::process::distribution::Methods;
use crate::process::inheritance::{Export, Propagate};
use crate::process::{bytes, cpu_bind, distribution, streams};

job_options! {
    /// The options that say how a job's tasks are started. The submit hook neither gets nor sets them. They
    /// are applied last, because `-m arbitrary` may complete the resource request.
    struct ProcessOptions {
        /// How ranks are placed on nodes: block, cyclic, plane=SIZE, or arbitrary for one per entry of -w; then
        /// on sockets and cores, as in block:cyclic; ,Pack fills each node first
        #[arg(short = 'm', long, value_name = "METHOD", default_value = "block", value_parser = distribution::parse)]
        distribution: Methods {
            set: |job, options| options.distribution.apply(&mut job.spec)?,
            get: None, show: NoRow, sbatch: Some("SBATCH_DISTRIBUTION"), step: Ignores, update: [],
        }
        /// Bind tasks to CPUs: none, threads, cores, sockets, ldoms, map_cpu:LIST or mask_cpu:LIST;
        /// verbose reports each binding
        #[arg(long, value_name = "[verbose,]TYPE", value_parser = cpu_bind::parse)]
        cpu_bind: Option<CpuBind> {
            set: |job, options| {
                let CpuBind { binding, numa_binding, is_verbose } = options.cpu_bind.clone().unwrap_or_default();
                (job.spec.process.binding, job.spec.process.shows_binding) = (binding, is_verbose);
                job.spec.request.refinements.numa_binding = numa_binding;
            },
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        /// The interface offered to MPI libraries: auto, pmi, pmix or none; or torch, which also sets the
        /// variables of torch.distributed
        #[arg(long, value_name = "KIND", default_value = "auto", value_parser = process::parse_mpi)]
        mpi: Mpi {
            set: |job, options| job.spec.process.mpi = options.mpi,
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        /// Send this signal SECONDS before the time limit, by default 60; with B:, the tasks' children
        /// do not get it
        #[arg(long, value_name = "[B:]SIGNAL[@SECONDS]", value_parser = process::parse_warning_signal)]
        signal: Option<WarningSignal> {
            set: |job, options| job.spec.process.warning = options.signal,
            get: None, show: NoRow, sbatch: Some("SBATCH_SIGNAL"), step: Ignores, update: [],
        }
        /// End the job as soon as a task fails
        #[arg(short = 'K', long, value_name = "0|1", num_args = 0..=1, require_equals = true, default_missing_value = "1")]
        #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true)]
        kill_on_bad_exit: Option<bool> {
            set: |job, options| job.spec.process.kill_on_bad_exit = options.kill_on_bad_exit == Some(true),
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        // Clap reads srun's -K0 and -K1 as -K followed by the flag -0 or -1.
        #[arg(short = '0', hide = true, requires = "kill_on_bad_exit")]
        k0: bool {
            set: |job, options| job.spec.process.kill_on_bad_exit &= !options.k0,
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        #[arg(short = '1', hide = true, requires = "kill_on_bad_exit")]
        k1: bool {
            set: |job, options| job.spec.process.kill_on_bad_exit |= options.k1,
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        /// The tasks' working directory [default: this one]
        #[arg(short = 'D', long, value_name = "DIR")]
        chdir: Option<PathBuf> {
            set: |job, options| process::set_directory(job, options.chdir.as_deref())?,
            get: None, show: NoRow, sbatch: None, step: Ignores, update: [],
        }
        /// Which variables tasks get: ALL, NONE, NIL, or a list of ALL, NAME and NAME=VALUE [default: ALL]
        #[arg(long, value_name = "LIST", value_parser = OsStringValueParser::new().map(bytes).try_map(Export::parse))]
        export: Option<Export> {
            set: |job, options| if let Some(export) = options.export.clone() {
                job.spec.process.variables = export.apply(job.spec.kind, &mut job.inherited.environment);
            },
            get: None, show: NoRow, sbatch: Some("SBATCH_EXPORT"), step: Ignores, update: [],
        }
        /// Which soft limits tasks get: ALL, NONE, or a list such as STACK,MEMLOCK [default: all but MEMLOCK]
        #[arg(long, value_name = "LIST", num_args = 0..=1, require_equals = true, default_missing_value = "ALL")]
        #[arg(value_parser = Propagate::parse)]
        propagate: Option<Propagate> {
            set: |job, options| if let Some(list) = &options.propagate { job.inherited.limits = list.limits() },
            get: None, show: NoRow, sbatch: None, step: Ignores, update: [],
        }
        /// A file for each task's standard input; or, for `run`, which tasks get its input: all, none or
        /// a rank [default: 0]
        #[arg(short = 'i', long, value_name = "PATTERN", value_parser = streams::file_pattern())]
        input: Option<BString> {
            set: |job, options| streams::set_input(&mut job.spec, options.input.as_ref())?,
            get: None, show: NoRow, sbatch: Some("SBATCH_INPUT"), step: Ignores, update: [],
        }
        /// Write standard output, and without -e standard error, to this file, such as out-%j.txt; none
        /// discards it, and for `run` a rank keeps only that rank's output
        #[arg(short = 'o', long, value_name = "PATTERN", value_parser = streams::file_pattern())]
        output: Option<BString> {
            set: |job, options| streams::set_output(&mut job.spec, options.output.as_ref())?,
            get: None, show: NoRow, sbatch: Some("SBATCH_OUTPUT"), step: Ignores, update: [],
        }
        /// Like --output, for standard error
        #[arg(short = 'e', long, value_name = "PATTERN", value_parser = streams::file_pattern())]
        error: Option<BString> {
            set: |job, options| streams::set_error(&mut job.spec, options.error.as_ref())?,
            get: None, show: NoRow, sbatch: Some("SBATCH_ERROR"), step: Ignores, update: [],
        }
        /// Whether the output files are emptied first [default: only in the job's first attempt]
        #[arg(long, value_name = "append|truncate", value_parser = streams::parse_open_mode)]
        open_mode: Option<bool> {
            set: |job, options| job.spec.process.truncate = options.open_mode,
            get: None, show: NoRow, sbatch: Some("SBATCH_OPEN_MODE"), step: Ignores, update: [],
        }
        /// Start each line of output with its task's rank
        #[arg(short = 'l', long)]
        label: bool {
            set: |job, options| job.spec.process.label = options.label,
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        /// Make each task's standard output a terminal, so that programs write each line at once
        #[arg(short = 'u', long)]
        unbuffered: bool {
            set: |job, options| job.spec.process.is_unbuffered = options.unbuffered,
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        /// Run rank 0 on a terminal that is connected to this one, and discard the other ranks' output
        #[arg(long, conflicts_with_all = ["input", "output", "error", "label"])]
        pty: bool {
            set: |job, options| if options.pty { streams::set_terminal(&mut job.spec)? },
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        /// Run this before each task; it may print `export NAME=VALUE`, `unset NAME` and `print TEXT` lines
        #[arg(long, value_name = "PROGRAM")]
        task_prolog: Option<PathBuf> {
            set: |job, options| job.spec.process.task_prolog = process::in_directory(job, &options.task_prolog),
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        /// Run this after each task, for at most 5 s
        #[arg(long, value_name = "PROGRAM")]
        task_epilog: Option<PathBuf> {
            set: |job, options| job.spec.process.task_epilog = process::in_directory(job, &options.task_epilog),
            get: None, show: NoRow, sbatch: None, step: RunOnly, update: [],
        }
        /// Run this line with /bin/sh instead of a COMMAND
        #[arg(long, value_name = "LINE", conflicts_with = "command")]
        wrap: Option<OsString> {
            set: |job, options| if let Some(line) = &options.wrap { process::set_shell_line(&mut job.spec, line) },
            get: None, show: NoRow, sbatch: None, step: Ignores, update: [],
        }
        /// The program that each task runs, and its arguments
        #[arg(required_unless_present = "wrap", trailing_var_arg = true)]
        command: Vec<OsString> {
            set: |job, options| if options.wrap.is_none() { process::set_command(&mut job.spec, &options.command) },
            get: None, show: NoRow, sbatch: None, step: Ignores, update: [],
        }
    }
}
