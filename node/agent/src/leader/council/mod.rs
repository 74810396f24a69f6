//! Which nodes vote and own the services, and how they give that up for a reboot.

mod eligibility;
pub mod reboots;
pub mod reconfigurer;
pub mod services;
