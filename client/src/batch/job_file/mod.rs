//! Job files. Every option of `submit` has a key, which means the same.

mod command_list;
mod file;
mod order;
mod section;

pub use file::read;
