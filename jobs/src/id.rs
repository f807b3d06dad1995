//! The names of jobs and of their attempts.

use std::fmt;

use gpudibs_pool::{Timestamp, random_hex};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const LONGEST_NAME: usize = 40;
const TIME: usize = "YYYYmmdd_HHMMSS".len();

/// `YYYYmmdd_HHMMSS_<name>_<8 hex>`, which is always a plain file name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct JobId(String);

impl JobId {
    /// The length of the hex part.
    pub const HEX: usize = 8;

    pub fn new(name: &str, at: Timestamp) -> JobId {
        JobId(format!("{}_{}_{}", at.compact(), JobId::safe_name(name), &random_hex()[..Self::HEX]))
    }

    pub fn parse(text: &str) -> Option<JobId> {
        let (time, rest) = text.split_at_checked(TIME)?;
        let (name, hex) = rest.strip_prefix('_')?.rsplit_once('_')?;
        let valid = time.bytes().enumerate().all(
            |(at, byte)| {
                if at == 8 { byte == b'_' } else { byte.is_ascii_digit() }
            },
        ) && (1..=LONGEST_NAME).contains(&name.len())
            && name.chars().all(is_safe)
            && hex.len() == Self::HEX
            && hex.bytes().all(|byte| byte.is_ascii_hexdigit());
        valid.then(|| JobId(text.into()))
    }

    /// A job's name in the form in which it appears in its id.
    pub fn safe_name(name: &str) -> String {
        let words: Vec<&str> = name.split(|c| !is_safe(c)).filter(|word| !word.is_empty()).collect();
        let mut safe = words.join("-");
        safe.truncate(LONGEST_NAME);
        if safe.is_empty() { "job".into() } else { safe }
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn time(&self) -> &str {
        &self.0[..TIME]
    }

    pub fn name(&self) -> &str {
        &self.0[TIME + 1..self.0.len() - Self::HEX - 1]
    }

    /// The hex part, by which people call the job.
    pub fn short(&self) -> &str {
        &self.0[self.0.len() - Self::HEX..]
    }

    pub fn attempt(&self, number: u32) -> AttemptId {
        AttemptId { job: self.clone(), number }
    }
}

fn is_safe(c: char) -> bool {
    c.is_ascii_alphanumeric() || c == '-' || c == '_'
}

impl TryFrom<String> for JobId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        JobId::parse(&text).ok_or("not a job id")
    }
}

impl fmt::Display for JobId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Shown as its folder's name: the job id, with `.2` and so on after the first attempt.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
pub struct AttemptId {
    pub job: JobId,
    pub number: u32,
}

impl AttemptId {
    pub fn parse(text: &str) -> Option<AttemptId> {
        let (job, number) = text.split_once('.').unwrap_or((text, "1"));
        let id = JobId::parse(job)?.attempt(number.parse().ok()?);
        (id.number > 0 && id.to_string() == text).then_some(id)
    }
}

impl fmt::Display for AttemptId {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.number {
            1 => write!(f, "{}", self.job),
            number => write!(f, "{}.{number}", self.job),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_name_makes_a_valid_id() {
        let long = "x".repeat(100);
        for (name, safe) in [
            ("lr=0.1 / b", "lr-0-1-b"),
            ("../..", "job"),
            ("données", "donn-es"),
            ("a_b", "a_b"),
            (&long, &long[..40]),
        ] {
            let id = JobId::new(name, Timestamp::now());
            assert_eq!(id.name(), safe);
            assert_eq!(JobId::parse(id.as_str()), Some(id));
        }
    }

    #[test]
    fn an_attempt_has_one_spelling() {
        let job = "20260101_000000_a_0123abcd";
        assert_eq!(AttemptId::parse(job).unwrap().number, 1);
        assert_eq!(AttemptId::parse(&format!("{job}.12")).unwrap().number, 12);
        for suffix in [".1", ".0", ".02", ".", "/x", "0"] {
            assert_eq!(AttemptId::parse(&format!("{job}{suffix}")), None, "{suffix}");
        }
    }
}
