//! Samples, and how they are summed up.

use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

/// In milliseconds.
#[derive(Default)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        sorted[((sorted.len() - 1) as f64 * share).round() as usize]
    }
}

impl fmt::Display for Samples {
    /// The median, with the quartiles.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{:.1} ms ({:.1} to {:.1})", self.median(), self.quantile(0.25), self.quantile(0.75))
    }
}

/// On the clock that bash's `$EPOCHREALTIME` reads.
pub fn now_ms() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64() * 1000.0
}

/// Every page that no other process shares, in MB.
pub fn private_mb(pid: i32) -> f64 {
    let rollup = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).unwrap();
    let sizes = rollup
        .lines()
        .filter(|line| line.starts_with("Private_"))
        .map(|line| line.split_whitespace().nth(1).unwrap().parse::<f64>().unwrap());
    sizes.sum::<f64>() / 1024.0
}

impl crate::harness::Lab {
    /// Cancelling thousands of jobs one by one would take longer than all the rest.
    pub fn drop_queue(&self) {
        std::fs::rename(self.path(&self.mine("tickets")), self.path("dropped")).unwrap();
        self.runners().into_iter().for_each(crate::harness::end_process);
    }
}
