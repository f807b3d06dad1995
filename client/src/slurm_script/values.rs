//! Times, sizes and arrays as Slurm writes them.

use std::collections::BTreeSet;

use gpudibs_policy::{InvalidValue, parse_size};
use gpudibs_pool::duration;

use crate::sweep::MOST_JOBS;

pub fn count(text: &str) -> Result<u32, InvalidValue> {
    text.parse().ok().filter(|&count| count > 0).ok_or_else(|| format!("`{text}` is not a count").into())
}

/// `None` for no limit. A bare number is minutes, and after days the first number is hours.
pub fn seconds(text: &str) -> Result<Option<u64>, InvalidValue> {
    if ["unlimited", "infinite", "-1"].contains(&text.to_lowercase().as_str()) {
        return Ok(None);
    }
    let unclear =
        || InvalidValue::from(format!("`{text}` is not a time as Slurm reads one, such as 90 or 1-12:00:00"));
    let numbers =
        text.split(['-', ':']).map(|part| part.parse::<u32>().map(u64::from).map_err(|_| unclear()));
    let has_days = text.split(':').next().is_some_and(|first| first.contains('-'));
    let units: &[u64] = match (has_days, text.matches('-').count(), text.matches(':').count()) {
        (false, 0, 0 | 1) => &[60, 1],
        (false, 0, 2) => &[3600, 60, 1],
        (true, 1, 0..=2) => &[86_400, 3600, 60, 1],
        _ => return Err(unclear()),
    };
    let seconds: u64 =
        numbers.zip(units).map(|(number, unit)| Ok(number? * unit)).sum::<Result<_, InvalidValue>>()?;
    Ok((seconds > 0).then_some(seconds))
}

/// A bare number is megabytes.
pub fn megabytes(text: &str) -> Result<u64, InvalidValue> {
    text.parse::<u32>().map(u64::from).or_else(|_| parse_size(text))
}

/// `B:USR1@120` as `--signal` takes it. The flag `R` concerns Slurm's reservations, and is dropped.
pub fn signal(text: &str) -> String {
    let (flags, signal) = text.rsplit_once(':').unwrap_or(("", text));
    let prefix = if flags.contains(['B', 'b']) { "B:" } else { "" };
    let unit = if signal.contains('@') { "s" } else { "" };
    format!("{prefix}{signal}{unit}")
}

/// `now+2hours` as `--at` takes it. The two read a date or a time of day alike.
pub fn begin(text: &str) -> String {
    let Some(wait) = text.strip_prefix("now+") else { return text.into() };
    let (number, unit) = wait.split_at(wait.find(|c: char| !c.is_ascii_digit()).unwrap_or(wait.len()));
    let short = format!("{number}{}", unit.chars().next().unwrap_or('s'));
    if duration::parse(&short).is_ok() { format!("in {short}") } else { text.into() }
}

pub struct Array {
    /// In order, and never empty.
    pub indices: Vec<u32>,
    pub step: u32,
    pub throttle: Option<u32>,
}

/// `0-15:4,20%2`
pub fn array(text: &str) -> Result<Array, InvalidValue> {
    let unclear = || InvalidValue::from(format!("`{text}` is not an array, such as 0-9, 1,3,5 or 0-99:2%4"));
    let number = |part: &str| part.parse::<u32>().map_err(|_| unclear());
    let (list, throttle) = text.split_once('%').map_or((text, None), |(list, most)| (list, Some(most)));
    let (mut indices, mut step) = (BTreeSet::new(), 1);
    for part in list.trim_matches(['[', ']']).split(',') {
        let (range, stride) = part.split_once(':').unwrap_or((part, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let range =
            Some(number(first)?..=number(last)?).filter(|range| !range.is_empty()).ok_or_else(unclear)?;
        step = count(stride)?;
        indices.extend(range.step_by(step as usize).take(MOST_JOBS + 1));
        if indices.len() > MOST_JOBS {
            return Err(format!("an array has at most {MOST_JOBS} tasks").into());
        }
    }
    let throttle = throttle.map(number).transpose()?.filter(|&most| most > 0);
    Ok(Array { indices: indices.into_iter().collect(), step, throttle })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_is_read_as_slurm_reads_it() {
        let cases = [
            ("90", 5400),
            ("2:30", 150),
            ("1:02:03", 3723),
            ("1-2", 93_600),
            ("1-0:30", 88_200),
            ("0-0:0:5", 5),
        ];
        cases
            .into_iter()
            .for_each(|(text, expected)| assert_eq!(seconds(text), Ok(Some(expected)), "{text}"));
        assert_eq!(["0", "UNLIMITED"].map(seconds), [Ok(None), Ok(None)]);
        assert!(["", "2h", "1:2:3:4", "1-2-3", "1:2-3"].iter().all(|text| seconds(text).is_err()));
    }

    #[test]
    fn an_array_has_each_index_once() {
        let Array { indices, throttle, .. } = array("8,0-8:4,2%3").unwrap();
        assert_eq!((indices, throttle), (vec![0, 2, 4, 8], Some(3)));
        assert!(["", "3-1", "1-4:0", "0-4000000000", "1-$N"].iter().all(|text| array(text).is_err()));
    }
}
