//! Reaching the hosts' helpers through the system's ssh.

mod command;
mod connections;
mod error;
mod install;
mod pending;
mod session;
mod user_config;

pub use command::SshCommands;
pub use connections::Connections;
pub use error::HostError;
pub use pending::Pending;
