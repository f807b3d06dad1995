//! How a GPU's state looks, in `gpus` and in `top`.

use anstyle::Style;
use gpudibs_client::backend::{GpuReport, GpuState};

use crate::output::{BAD, CAUTION, FAINT, GOOD, NOTE, ODD, PLAIN};

pub fn style_of_gpu(state: GpuState) -> Style {
    match state {
        GpuState::Free | GpuState::Preemptible => GOOD,
        GpuState::Job | GpuState::Shared => PLAIN,
        GpuState::Booked => NOTE,
        GpuState::Idle | GpuState::AboveShare => ODD,
        GpuState::Outside => CAUTION,
        GpuState::Fault | GpuState::Resting => BAD,
        GpuState::Off => FAINT,
    }
}

/// What makes it stand out without colour, and what that means.
pub fn mark_of(state: GpuState) -> Option<(char, &'static str)> {
    match state {
        GpuState::Preemptible => Some(('~', "to be had: its job is pre-emptible")),
        GpuState::Idle => Some(('z', "held but idle")),
        GpuState::Outside => Some(('!', "in use outside gpudibs")),
        GpuState::Shared => Some(('&', "shared")),
        GpuState::AboveShare => Some(('+', "shared, with a job above its share")),
        GpuState::Free
        | GpuState::Job
        | GpuState::Booked
        | GpuState::Fault
        | GpuState::Resting
        | GpuState::Off => None,
    }
}

/// What stands in its cell in place of figures.
pub fn word_for(report: &GpuReport) -> Option<String> {
    match report.state {
        GpuState::Free => Some(format!("free {:>3}", short_size(report.gpu.memory_free_mb))),
        GpuState::Booked => Some("booked".into()),
        GpuState::Fault => Some("FAULT".into()),
        GpuState::Resting => Some("resting".into()),
        GpuState::Off => Some("off".into()),
        _ => None,
    }
}

/// `97%`
pub fn load_of(report: &GpuReport) -> String {
    report.gpu.utilization_gpu.map_or("?%".into(), |load| format!("{}%", load.min(100)))
}

/// `45G`, in whole gigabytes.
pub fn short_size(mb: Option<u64>) -> String {
    mb.map_or("?G".into(), |mb| format!("{:.0}G", mb as f64 / 1024.0))
}
