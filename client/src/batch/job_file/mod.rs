//! Job files. Every option of `submit` has a key, which means the same.

mod command_list;
mod file;
mod keys;
mod order;
mod reader;

pub use file::read;
