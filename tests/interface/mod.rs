//! What people read and type.

mod commands;
mod completions;
mod drivers;
pub mod manual;
mod overview;
mod shell;
mod top;
mod usage;
