//! Cards and hosts for this crate's tests.

use crate::{Card, Gpu, Hold, HostView};

pub fn gpu(index: u32, total_mb: u64) -> Gpu {
    let name = Some("NVIDIA A40".into());
    Gpu { index, uuid: format!("GPU-{index}"), name, memory_total_mb: Some(total_mb), ..Gpu::default() }
        .emptied()
}

pub fn card(index: u32, total_mb: u64) -> Card {
    Card { gpu: gpu(index, total_mb), ..Card::default() }
}

pub fn host(sizes_mb: &[u64]) -> HostView {
    HostView {
        cards: (0..).zip(sizes_mb).map(|(index, &mb)| card(index, mb)).collect(),
        free_cores: 4,
        ..HostView::default()
    }
}

pub fn held(user: &str) -> Hold {
    Hold::Job { job_id: "20260101_000000_train_51be03aa".into(), user: user.into(), ends_by: None }
}
