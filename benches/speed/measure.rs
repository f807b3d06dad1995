//! Samples, and how they are summed up.

use std::fmt;
use std::process::Command;
use std::time::{SystemTime, UNIX_EPOCH};

use crate::harness::Run;

/// In milliseconds.
#[derive(Clone, Default)]
pub struct Samples(pub Vec<f64>);

impl Samples {
    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    fn quantile(&self, share: f64) -> f64 {
        let mut sorted = self.0.clone();
        sorted.sort_by(f64::total_cmp);
        let at = (sorted.len() - 1) as f64 * share;
        let (low, high) = (sorted[at.floor() as usize], sorted[at.ceil() as usize]);
        low + (high - low) * at.fract()
    }
}

impl fmt::Display for Samples {
    /// The median, with the quartiles.
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let digits = usize::from(self.median() < 100.0);
        let [low, median, high] = [0.25, 0.5, 0.75].map(|share| self.quantile(share));
        write!(f, "{median:.digits$} ms ")?;
        if self.0.len() == 1 {
            write!(f, "(one run)")
        } else {
            write!(f, "({low:.digits$} to {high:.digits$})")
        }
    }
}

/// One thing to measure in each round. It may sit a round out, or give several samples.
pub type Case<'a> = (String, Box<dyn Fn(usize) -> Vec<f64> + 'a>);

pub fn case<'a>(name: impl Into<String>, measure: impl Fn() -> f64 + 'a) -> Case<'a> {
    (name.into(), Box::new(move |_| vec![measure()]))
}

/// Its first row is the baseline of the others.
pub struct Table {
    pub title: &'static str,
    pub rows: Vec<(String, Samples)>,
    pub is_charted: bool,
}

impl Table {
    pub fn interleave(title: &'static str, rounds: usize, cases: Vec<Case>) -> Table {
        let mut rows: Vec<_> = cases.iter().map(|(name, _)| (name.clone(), Samples::default())).collect();
        for round in 0..rounds {
            for ((_, samples), (_, measure)) in rows.iter_mut().zip(&cases) {
                samples.0.extend(measure(round));
            }
        }
        Table { title, rows, is_charted: false }
    }

    pub fn charted(self) -> Table {
        Table { is_charted: true, ..self }
    }
}

impl fmt::Display for Table {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "| {} | time | ratio |\n|---|---|---|", self.title)?;
        let base = self.rows[0].1.median();
        self.rows.iter().try_for_each(|(name, samples)| {
            writeln!(f, "| {name} | {samples} | {:.2} |", samples.median() / base)
        })
    }
}

/// On the clock that bash's `$EPOCHREALTIME` reads.
pub fn now_ms() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs_f64() * 1000.0
}

pub fn time(command: &mut Command) -> f64 {
    let began = now_ms();
    command.run().ok();
    now_ms() - began
}

/// With its peak memory in MB. Its output must fit a pipe.
pub fn time_and_peak(command: &mut Command) -> (f64, f64) {
    let (began, mut child, mut peak_kb) = (now_ms(), command.spawn().unwrap(), 0);
    while child.try_wait().unwrap().is_none() {
        let status = procfs::process::Process::new(child.id() as i32).and_then(|process| process.status());
        peak_kb = status.ok().and_then(|status| status.vmhwm).unwrap_or(peak_kb);
        std::thread::sleep(std::time::Duration::from_millis(5));
    }
    let took = now_ms() - began;
    child.run().ok();
    (took, peak_kb as f64 / 1024.0)
}
