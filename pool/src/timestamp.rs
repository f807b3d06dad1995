//! Points in time, written as RFC 3339 in UTC.

use std::borrow::Cow;
use std::fmt;
use std::fs::Metadata;
use std::ops::{Add, Sub};
use std::time::Duration;

use rustix::fs::MetadataExt;
use schemars::{JsonSchema, Schema, SchemaGenerator, json_schema};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

/// Microseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(i64);

impl Timestamp {
    pub fn now() -> Self {
        OffsetDateTime::now_utc().into()
    }

    pub fn from_micros(micros: i64) -> Self {
        Timestamp(micros)
    }

    /// When a file's content or inode last changed, by the clock of the machine that stores it.
    pub fn of_change(file: &Metadata) -> Self {
        file_time(file.ctime(), file.ctime_nsec())
    }

    /// When a file says that its content was last written. A copy keeps that time.
    pub fn of_write(file: &Metadata) -> Self {
        file_time(file.mtime(), file.mtime_nsec())
    }

    pub fn micros(self) -> i64 {
        self.0
    }

    /// Minutes since 1970.
    pub fn minute(self) -> i64 {
        self.0.div_euclid(60_000_000)
    }

    /// The time since `earlier`. Zero if that is in fact later, as happens between machines whose clocks differ.
    pub fn since(self, earlier: Timestamp) -> Duration {
        Duration::from_micros(self.0.saturating_sub(earlier.0).max(0) as u64)
    }

    pub fn age(self) -> Duration {
        Self::now().since(self)
    }

    /// `YYYYmmdd_HHMMSS`
    pub fn compact(self) -> String {
        self.to_seconds().replace(['-', ':'], "").replace(' ', "_")
    }

    /// `YYYY-mm-dd HH:MM:SS`
    pub fn to_seconds(self) -> String {
        let time = OffsetDateTime::from_unix_timestamp(self.0.div_euclid(1_000_000))
            .unwrap_or(OffsetDateTime::UNIX_EPOCH);
        format!("{} {:02}:{:02}:{:02}", time.date(), time.hour(), time.minute(), time.second())
    }
}

impl From<OffsetDateTime> for Timestamp {
    fn from(time: OffsetDateTime) -> Self {
        Timestamp((time.unix_timestamp_nanos() / 1000) as i64)
    }
}

impl Add<Duration> for Timestamp {
    type Output = Timestamp;

    fn add(self, duration: Duration) -> Timestamp {
        Timestamp(self.0.saturating_add(duration.as_micros().try_into().unwrap_or(i64::MAX)))
    }
}

impl Sub<Duration> for Timestamp {
    type Output = Timestamp;

    fn sub(self, duration: Duration) -> Timestamp {
        Timestamp(self.0.saturating_sub(duration.as_micros().try_into().unwrap_or(i64::MAX)))
    }
}

/// Always with six decimals, so that the texts sort as the times do.
impl fmt::Display for Timestamp {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}.{:06}Z", self.to_seconds().replace(' ', "T"), self.0.rem_euclid(1_000_000))
    }
}

impl JsonSchema for Timestamp {
    fn schema_name() -> Cow<'static, str> {
        "Timestamp".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        json_schema!({"type": "string", "format": "date-time"})
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let text = String::deserialize(input)?;
        OffsetDateTime::parse(&text, &Rfc3339).map(Self::from).map_err(de::Error::custom)
    }
}

pub(crate) fn file_time(seconds: i64, nanos: i64) -> Timestamp {
    Timestamp::from_micros(seconds.saturating_mul(1_000_000).saturating_add(nanos / 1000))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_reads_back_as_it_was_written() {
        let time = Timestamp::from_micros(1_798_193_702_000_050);
        let text = serde_json::to_string(&time).unwrap();
        assert_eq!(text, r#""2026-12-25T10:15:02.000050Z""#);
        assert_eq!(serde_json::from_str::<Timestamp>(&text).unwrap(), time);
        assert_eq!(time.compact(), "20261225_101502");
    }
}
