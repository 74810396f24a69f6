//! The C programs in `tests/programs`, built against the system's libraries.

use std::path::Path;
use std::process::Command;
use std::sync::OnceLock;

use crate::{RunCaptured, Sandbox};

/// Settings for many MPI nodes on one small host, whichever launcher starts them.
pub const MPI_SETTINGS: [(&str, &str); 7] = [
    // MPICH 4 over UCX's TCP hangs in `MPI_Finalize`.
    ("UCX_TLS", "self,sm"),
    ("OMPI_MCA_pml", "ob1"),
    ("OMPI_MCA_btl_tcp_if_include", "lo"),
    ("OMPI_MCA_mpi_yield_when_idle", "1"),
    ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT", "1"),
    ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1"),
];

/// A test program: a source file, and the library that it is built with. The source says what it does.
#[derive(Clone, Copy, Debug)]
pub enum Program {
    /// `world.c` with MPICH.
    Mpich,
    /// `world.c` with Open MPI.
    OpenMpi,
    /// `pmi2.c` with Slurm's libpmi2.
    Pmi2,
    /// `pmix.c` with libpmix.
    Pmix,
    /// `fence.c`, which needs no library.
    Fence,
}

impl Program {
    /// The path of the executable, which is built on the first call.
    pub fn path(self) -> &'static str {
        static PATHS: [OnceLock<String>; 5] = [const { OnceLock::new() }; 5];
        PATHS[self as usize].get_or_init(|| self.build())
    }

    fn build(self) -> String {
        let compile = match self {
            Self::Mpich => "mpicc.mpich world.c",
            Self::OpenMpi => "mpicc.openmpi world.c",
            Self::Pmi2 => "cc pmi2.c -lpmi2",
            Self::Pmix => "cc pmix.c $(pkg-config --cflags --libs pmix)",
            Self::Fence => "cc fence.c",
        };
        build(compile, &format!("{self:?}"))
    }
}

/// Runs the shell's line `compile` in `tests/programs`, and returns the path of the executable that it has made.
pub(crate) fn build(compile: &str, name: &str) -> String {
    let path = std::env::current_exe()
        .unwrap()
        .with_file_name(format!("program-{name}"));
    // Renamed into place, as another test may be using the old one.
    let script = format!(r#"{compile} -O2 -Wall -Wextra -Werror -o "$0.$$" && mv "$0.$$" "$0""#);
    Command::new("sh")
        .current_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("programs"))
        .args(["-c", &script])
        .arg(&path)
        .run()
        .ok();
    path.into_os_string().into_string().unwrap()
}

impl Sandbox {
    /// Like [`Self::banyan`], with [`MPI_SETTINGS`]. Any `PROGRAM` stands for the program's path.
    #[track_caller]
    pub fn mpi(&self, program: Program, arguments: &str) -> Command {
        let path = shlex::try_quote(program.path()).unwrap();
        let mut command = self.banyan(&arguments.replace("PROGRAM", &path));
        command.envs(MPI_SETTINGS);
        command
    }
}
