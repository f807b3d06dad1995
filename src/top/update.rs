//! What the other threads send to the one that draws.

use gpudibs_client::backend::GpuUpdate;
use gpudibs_jobs::{JobId, Status};
use ratatui::crossterm::event::Event;

use crate::render::table::Cell;

pub enum Update {
    Input(Event),
    Host(Box<GpuUpdate>),
    Jobs(Vec<JobRow>),
    Log(JobId, Vec<String>),
    Message(String),
    HungUp,
}

pub struct JobRow {
    pub id: JobId,
    pub label: String,
    pub is_mine: bool,
    pub status: Status,
    pub cells: Vec<Cell>,
}
