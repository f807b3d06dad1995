//! Turning the library's data into tables, grids and pages.

pub mod gpus;
pub mod grid;
pub mod jobs;
pub mod nodes;
pub mod processes;
pub mod table;
pub mod usage_page;
