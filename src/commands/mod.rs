//! One file for each verb. A command returns its exit code.

pub mod advise;
pub mod autostart;
pub mod background;
pub mod batch;
pub mod book;
pub mod bookings;
pub mod cancel;
pub mod clean_locks;
pub mod completions;
pub mod doctor;
pub mod end_rest;
pub mod events;
pub mod gpus;
pub mod harvest;
pub mod init;
pub mod keep_input;
pub mod locks;
pub mod logs;
pub mod ls;
pub mod prune;
pub mod reference;
pub mod reorder;
pub mod requeue;
pub mod results;
pub mod retry;
pub mod run;
pub mod shell;
pub mod show;
pub mod submit;

pub mod top;
pub mod update;
pub mod usage;
pub mod wait;
