//! The options that say how tasks are started, and the hardware that they get.

mod distributions;
mod endings;
mod environment;
mod glibc;
mod hardware;
mod nvidia;
mod streams;
mod terminal;
mod x11;

use std::fs;
use std::os::unix::fs::PermissionsExt;

use banyan_tests::Sandbox;

fn write_script(sandbox: &Sandbox, name: &str, lines: &str) {
    sandbox.write(name, format!("#!/bin/sh\n{lines}\n"));
    fs::set_permissions(sandbox.path(name), fs::Permissions::from_mode(0o755)).unwrap();
}
