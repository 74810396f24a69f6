//! How the site's programs for burst buffers are called.

use banyan_sched::{BufferStage, BurstBufferRules, HeldBuffer, JobId};

use crate::io::ProgramRun;

pub fn program_run(
    rules: &BurstBufferRules,
    job: JobId,
    buffer: &HeldBuffer,
    epoch: u64,
) -> ProgramRun {
    let (program, stage) = match buffer.stage {
        BufferStage::StagingOut => (&rules.stage_out, "out"),
        BufferStage::StagingIn | BufferStage::Ready => (&rules.stage_in, "in"),
    };
    let variables = [
        ("BANYAN_JOB_ID", job.0.to_string()),
        ("BANYAN_JOB_USER", buffer.user.name.clone()),
        ("BANYAN_JOB_UID", buffer.user.uid.to_string()),
        ("BANYAN_JOB_GID", buffer.user.gid.to_string()),
        ("BANYAN_BB_STAGE", stage.into()),
        ("BANYAN_BB_SIZE_MIB", buffer.request.size.to_string()),
        ("BANYAN_BB_DIRECTIVES", buffer.request.directives.clone()),
        ("BANYAN_BB_HAS_RUN", u8::from(buffer.has_run).to_string()),
        ("BANYAN_BB_EPOCH", epoch.to_string()),
    ];
    ProgramRun {
        program: program.clone(),
        arguments: Vec::new(),
        variables: variables.into(),
        input: String::new(),
        timeout: rules.timeout,
    }
}
