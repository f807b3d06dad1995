//! The live view.
//!
//! This thread only draws. The hosts, the jobs and the keyboard each have a thread that sends it
//! updates, so neither a hung host nor a hung disk freezes the screen.

mod draw;
mod jobs;
mod main_loop;
mod state;
mod update;

pub use main_loop::show;
