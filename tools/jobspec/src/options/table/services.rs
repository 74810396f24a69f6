//! The rows of the option table for what the site's programs do for a job: mail and staging.

use std::convert::identity;
use std::path::PathBuf;

use banyan_sched::{JobSpec, MailRequest, MailTypes};
use clap::ArgAction;
use serde_json::json;

use super::non_empty;
use crate::options::facets::Show::{NoRow, Row};
use crate::options::facets::Step::Ignores;
use crate::options::facets::job_options;
use crate::{burst_buffer, values};

job_options! {
    /// The options for a job's mail and its burst buffer. An empty value asks for nothing.
    struct ServiceOptions {
        /// Send mail at these events: BEGIN, END, FAIL, REQUEUE, INVALID_DEPEND, STAGE_OUT, ALL of those,
        /// TIME_LIMIT[_50|_80|_90] or NONE; with ARRAY_TASKS, for each member of an array
        #[arg(long, value_name = "TYPE,...", action = ArgAction::Append, value_parser = values::mail_types)]
        mail_type: Option<MailTypes> {
            set: |job, options| edit_mail(&mut job.spec, |mail| mail.types = options.mail_type.clone().unwrap_or_default()),
            get: Some(|job| {
                let types = job.spec.mail.as_ref().map(|mail| &mail.types);
                json!(types.filter(|types| !types.0.is_empty()).map(ToString::to_string))
            }),
            show: Row("Mail at"), sbatch: None, step: Ignores,
            update: [|flag| flag.action(ArgAction::Set), mail_types: |given| given.mail_type.clone()],
        }
        /// Send the mail to these addresses [default: your user name]
        #[arg(long, value_name = "ADDRESS,...", value_parser = values::mail_recipients)]
        mail_user: Option<String> {
            set: |job, options| edit_mail(&mut job.spec, |mail| mail.recipients = options.mail_user.clone().unwrap_or_default()),
            get: Some(|job| json!(non_empty(job.spec.mail.as_ref().map(|mail| mail.recipients.clone())))),
            show: Row("Mail to"), sbatch: None, step: Ignores,
            update: [identity, mail_recipients: |given| given.mail_user.clone()],
        }
        /// A burst buffer: its size, or directives for the site's staging programs with capacity=SIZE among them
        #[arg(long, value_name = "SIZE|DIRECTIVES")]
        bb: Option<String> {
            set: |job, options| job.spec.burst_buffer = burst_buffer::parse(options.bb.as_deref().unwrap_or_default())?,
            get: Some(|job| json!(job.spec.burst_buffer.as_ref().map(|buffer| &buffer.directives))),
            show: Row("Burst buffer"), sbatch: Some("SBATCH_BURST_BUFFER"), step: Ignores, update: [],
        }
        /// Like --bb, with the directives in this file
        #[arg(long, value_name = "FILE", conflicts_with = "bb")]
        bbf: Option<PathBuf> {
            set: |job, options| if let Some(path) = &options.bbf { job.spec.burst_buffer = burst_buffer::read_file(path)? },
            get: None, show: NoRow, sbatch: None, step: Ignores, update: [],
        }
    }
}

/// A job whose request is empty afterwards stores none.
fn edit_mail(spec: &mut JobSpec, edit: impl FnOnce(&mut MailRequest)) {
    let mut mail = spec.mail.take().map(|mail| *mail).unwrap_or_default();
    edit(&mut mail);
    spec.mail = (mail != MailRequest::default()).then(|| Box::new(mail));
}
