//! The signal that warns a job before its time limit, and when it is to give way.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use gpudibs_policy::InvalidValue;
use gpudibs_pool::duration;
use nix::sys::signal::Signal::{self, *};
use serde::{Deserialize, Serialize};

/// The signals that programs take as a message. The others report a fault, or cannot be caught.
const SIGNALS: [Signal; 11] =
    [SIGUSR1, SIGUSR2, SIGTERM, SIGINT, SIGHUP, SIGQUIT, SIGALRM, SIGXCPU, SIGURG, SIGWINCH, SIGCONT];

const COMMAND_ALONE: &str = "B:";

/// `--signal USR1@10m`
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Warning {
    /// The signal's name without `SIG`, since its number may be another on the job's host.
    signal: String,
    /// How long before the time limit it comes.
    lead_ms: u64,
    /// Slurm's `B:`: the signal is for the job's command itself, and for nothing that this has started.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_for_the_command_alone: bool,
}

impl Warning {
    pub fn signal(&self) -> Option<Signal> {
        format!("SIG{}", self.signal).parse().ok()
    }

    pub fn lead(&self) -> Duration {
        Duration::from_millis(self.lead_ms)
    }
}

impl FromStr for Warning {
    type Err = InvalidValue;

    /// Without a time, the warning comes a minute before the limit.
    fn from_str(text: &str) -> Result<Warning, InvalidValue> {
        let (name, lead) = text.split_once('@').unwrap_or((text, "1m"));
        let (whole, short_name) =
            (name.trim().to_uppercase(), |signal: &Signal| &signal.as_str()["SIG".len()..]);
        let typed = whole.strip_prefix(COMMAND_ALONE).unwrap_or(&whole);
        let is_typed = |signal: &&Signal| {
            [signal.as_str(), short_name(signal), &(**signal as i32).to_string()].contains(&typed)
        };
        let Some(signal) = SIGNALS.iter().find(is_typed) else {
            let known = Vec::from_iter(SIGNALS.iter().map(short_name)).join(", ");
            return Err(
                format!("`{}` is no signal that can warn a job; there are {known}", name.trim()).into()
            );
        };
        Ok(Warning {
            signal: short_name(signal).into(),
            lead_ms: duration::parse_positive(lead)?.as_millis() as u64,
            is_for_the_command_alone: typed != whole,
        })
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let prefix = if self.is_for_the_command_alone { COMMAND_ALONE } else { "" };
        write!(f, "{prefix}{}@{}", self.signal, duration::format_exactly(self.lead()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_warning_is_read_as_people_write_it() {
        let read =
            |text: &str| text.parse::<Warning>().map(|warning| warning.to_string()).map_err(String::from);
        let good = ["USR1@10m", "sigterm @ 90s", "2@1h", "usr2", "b:usr1"].map(|text| read(text).unwrap());
        assert_eq!(good, ["USR1@10m", "TERM@1m30s", "INT@1h", "USR2@1m", "B:USR1@1m"]);
        assert!(read("KILL@1m").unwrap_err().contains("there are USR1, USR2"));
        assert!(read("USR1@60").unwrap_err().contains("write 60s"));
        assert!(["", "@1m", "USR3", "USR1@", "USR1@0s", "USR1@1m@2m"].iter().all(|text| read(text).is_err()));
    }
}
