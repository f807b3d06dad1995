//! Changing a job's time limit, and what a limit must keep to.

use std::str::FromStr;
use std::time::Duration;

use gpudibs_policy::InvalidValue;
use gpudibs_pool::{Pool, duration};
use serde::{Deserialize, Serialize};

use crate::Spec;

/// `--time 20h`, `--time +12h` or `--time -2h`, in milliseconds.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum TimeChange {
    To(u64),
    By(i64),
}

impl FromStr for TimeChange {
    type Err = InvalidValue;

    fn from_str(text: &str) -> Result<TimeChange, InvalidValue> {
        let millis = |text| duration::parse_positive(text).map(|length| length.as_millis() as i64);
        Ok(match text.trim().split_at_checked(1) {
            Some(("+", rest)) => TimeChange::By(millis(rest)?),
            Some(("-", rest)) => TimeChange::By(-millis(rest)?),
            _ => TimeChange::To(millis(text)? as u64),
        })
    }
}

impl TimeChange {
    /// The job's new limit in milliseconds, if the pool and the job's warning allow it.
    pub fn applied_to(self, spec: &Spec, pool: &Pool) -> Result<u64, InvalidValue> {
        let limit_ms = match (self, spec.time_limit_ms) {
            (TimeChange::To(limit_ms), _) => limit_ms,
            (TimeChange::By(_), None) => return Err("it has no time limit to add to or take from".into()),
            (TimeChange::By(change), Some(old)) => old.saturating_add_signed(change),
        };
        let limit = Duration::from_millis(limit_ms);
        if limit.is_zero() {
            return Err("no time would be left of its limit".into());
        }
        // A job whose limit is above a pool's limit that was set later may still shorten it.
        if Some(limit_ms) > spec.time_limit_ms || spec.time_limit_ms.is_none() {
            check_time_limit(pool, limit)?;
        }
        Spec { time_limit_ms: Some(limit_ms), ..spec.clone() }.check_warning().map(|()| limit_ms)
    }
}

pub fn check_time_limit(pool: &Pool, limit: Duration) -> Result<(), InvalidValue> {
    let Some(most) = pool.settings.limits.max_time.filter(|most| limit > *most) else { return Ok(()) };
    let [limit, most] = [limit, most].map(duration::format_exactly);
    Err(format!("a time of {limit} is above the pool's limit of {most}").into())
}

impl Spec {
    /// What is `None` stays as it is. An idle timeout of 0 is none.
    pub fn with_limits(
        &self,
        pool: &Pool,
        time: Option<TimeChange>,
        idle_timeout_ms: Option<u64>,
    ) -> Result<Spec, InvalidValue> {
        let time_limit_ms = time.map(|time| time.applied_to(self, pool)).transpose()?;
        Ok(Spec {
            time_limit_ms: time_limit_ms.or(self.time_limit_ms),
            idle_timeout_ms: idle_timeout_ms.or(self.idle_timeout_ms).filter(|&ms| ms > 0),
            ..self.clone()
        })
    }

    /// Fails if the warning would come before the job starts.
    pub fn check_warning(&self) -> Result<(), InvalidValue> {
        match self.warning.as_ref().zip(self.time_limit()) {
            Some((warning, limit)) if warning.lead() >= limit => Err(format!(
                "the warning {warning} must be shorter than the time limit of {}",
                duration::format_exactly(limit)
            )
            .into()),
            _ => Ok(()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_change_of_time_is_absolute_unless_it_has_a_sign() {
        let read = ["2s", "+2s", " -2s"].map(|text| text.parse::<TimeChange>().unwrap());
        assert_eq!(read, [TimeChange::To(2000), TimeChange::By(2000), TimeChange::By(-2000)]);
        assert!(["+", "+-1s", "0s", "é"].iter().all(|text| text.parse::<TimeChange>().is_err()));
    }
}
