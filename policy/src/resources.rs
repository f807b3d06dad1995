//! A host's processors and main memory, which jobs are promised with `--cpus` and `--mem`.

use std::ops::Add;

use serde::{Deserialize, Serialize};

use crate::{Arch, InvalidValue, count, memory_size};

/// Zero stands for a job that has not asked, and is promised nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Amount {
    pub cpus: u32,
    pub memory_mb: u64,
}

impl Add for Amount {
    type Output = Amount;

    fn add(self, other: Amount) -> Amount {
        Amount {
            cpus: self.cpus.saturating_add(other.cpus),
            memory_mb: self.memory_mb.saturating_add(other.memory_mb),
        }
    }
}

impl Amount {
    pub(crate) fn less(self, other: Amount) -> Amount {
        Amount {
            cpus: self.cpus.saturating_sub(other.cpus),
            memory_mb: self.memory_mb.saturating_sub(other.memory_mb),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Resources {
    pub total: Amount,
    pub promised: Amount,
    /// The memory that is available now, less what jobs have been promised and do not use yet. It may be negative.
    pub spare_memory_mb: i64,
}

/// Why a host cannot give a job its processors or its memory.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum HostShortfall {
    #[error("has an {has} processor, and the job is for {needed}; --arch chooses")]
    OtherArch { has: Arch, needed: Arch },
    #[error("has only {}, and {needed} are needed", count(*.has as usize, "CPU"))]
    TooFewCpus { has: u32, needed: u32 },
    #[error("has only {} of RAM, and {} are needed", memory_size(*.has_mb), memory_size(*.needed_mb))]
    TooLittleMemory { has_mb: u64, needed_mb: u64 },
    #[error("{} left that no job has been promised, and {needed} needed", count(*.left as usize, "CPU"))]
    CpusPromised { left: u32, needed: u32 },
    #[error("{} of RAM left that no job has been promised, and {} needed", memory_size(*.left_mb), memory_size(*.needed_mb))]
    MemoryPromised { left_mb: u64, needed_mb: u64 },
    #[error("{} of RAM available, and {} needed", memory_size(*.spare_mb), memory_size(*.needed_mb))]
    MemoryInUse { spare_mb: u64, needed_mb: u64 },
}

impl Resources {
    /// What no waiting would give the job.
    pub fn lack_for_good(&self, needed: Amount) -> Option<HostShortfall> {
        if needed.cpus > self.total.cpus {
            Some(HostShortfall::TooFewCpus { has: self.total.cpus, needed: needed.cpus })
        } else if needed.memory_mb > self.total.memory_mb {
            Some(HostShortfall::TooLittleMemory { has_mb: self.total.memory_mb, needed_mb: needed.memory_mb })
        } else {
            None
        }
    }

    pub(crate) fn lack_now(&self, needed: Amount) -> Option<HostShortfall> {
        let (left, spare_mb) = (self.total.less(self.promised), self.spare_memory_mb.max(0) as u64);
        if needed.cpus > left.cpus {
            Some(HostShortfall::CpusPromised { left: left.cpus, needed: needed.cpus })
        } else if needed.memory_mb > left.memory_mb {
            Some(HostShortfall::MemoryPromised { left_mb: left.memory_mb, needed_mb: needed.memory_mb })
        } else if needed.memory_mb > spare_mb {
            Some(HostShortfall::MemoryInUse { spare_mb, needed_mb: needed.memory_mb })
        } else {
            None
        }
    }

    pub fn promise(&mut self, amount: Amount) {
        self.promised = self.promised + amount;
        self.spare_memory_mb = self.spare_memory_mb.saturating_sub_unsigned(amount.memory_mb);
    }

    /// Takes a promise back from a job that has ended. Its memory is spare again, and so is what it used beyond that.
    pub(crate) fn release(&mut self, amount: Amount, memory_used_mb: u64) {
        self.promised = self.promised.less(amount);
        self.spare_memory_mb =
            self.spare_memory_mb.saturating_add_unsigned(amount.memory_mb.max(memory_used_mb));
    }
}

/// Reads a size such as `64G`, `1.5T` or `500MB`, and returns megabytes. The units are powers of 1024.
pub fn parse_size(text: &str) -> Result<u64, InvalidValue> {
    let lower = text.trim().to_lowercase();
    let (number, unit) =
        lower.split_at(lower.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(lower.len()));
    let megabytes_each = match unit.trim_start() {
        "k" | "kb" | "kib" => 1.0 / 1024.0,
        "m" | "mb" | "mib" => 1.0,
        "g" | "gb" | "gib" => 1024.0,
        "t" | "tb" | "tib" => 1024.0 * 1024.0,
        "" if number == "0" => 0.0,
        _ => f64::NAN,
    };
    match number.parse().map(|number: f64| number * megabytes_each) {
        Ok(megabytes @ 0.0..=1e12) => Ok(megabytes.ceil() as u64),
        _ => Err(format!("`{text}` is not a clear size: write it with its unit, as in 64G or 500M").into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Criteria, HostView, Needs, Rules};

    #[test]
    fn a_size_needs_its_unit() {
        let good = ["64G", " 64 GiB", "1.5t", "500MB", "1k", "0"].map(|text| parse_size(text).unwrap());
        assert_eq!(good, [65_536, 65_536, 1_572_864, 500, 1, 0]);
        assert!(
            ["64", "", "G", "-1G", "1e3G", "64GG", "1.2.3M"].iter().all(|text| parse_size(text).is_err())
        );
    }

    #[test]
    fn memory_must_be_unpromised_and_really_there() {
        let (total, promised) = (Amount { cpus: 8, memory_mb: 100 }, Amount { cpus: 6, memory_mb: 40 });
        let view = HostView {
            resources: Some(Resources { total, promised, spare_memory_mb: 30 }),
            ..HostView::default()
        };
        let lack = |cpus, memory_mb| {
            view.lack(Criteria::new(&Needs { cpus, memory_mb, ..Needs::default() }, &Rules::default()))
        };
        assert_eq!([lack(None, None), lack(Some(2), Some(30))], [None, None]);
        assert_eq!(lack(Some(3), None), Some(HostShortfall::CpusPromised { left: 2, needed: 3 }));
        assert_eq!(lack(None, Some(31)), Some(HostShortfall::MemoryInUse { spare_mb: 30, needed_mb: 31 }));
        assert_eq!(lack(None, Some(61)), Some(HostShortfall::MemoryPromised { left_mb: 60, needed_mb: 61 }));
        assert_eq!(
            lack(Some(3), Some(101)),
            Some(HostShortfall::TooLittleMemory { has_mb: 100, needed_mb: 101 })
        );
    }
}
