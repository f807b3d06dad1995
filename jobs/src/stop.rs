//! `stop.json`: why an attempt is being stopped, or that it has been warned.
//!
//! A job that is stopped may save and exit with 0. So the record is written before the first signal, and whoever settles
//! the attempt without its supervisor does not take it for completed.

use gpudibs_pool::{Result, record};
use serde::{Deserialize, Serialize};

use crate::{NodeFolder, Stop, files};

#[derive(Serialize, Deserialize)]
struct Recorded {
    stop: Stop,
}

impl NodeFolder {
    pub fn recorded_stop(&self) -> Option<Stop> {
        record::read::<Recorded>(&self.dir, files::STOP).ok()?.map(|recorded| recorded.stop)
    }

    /// The warning or stop that a dead supervisor has left. It may have granted a requeue, and not yet recorded that.
    pub fn begun_stop(&self) -> Option<Stop> {
        self.granted_requeue().or_else(|| self.recorded_stop())
    }

    pub fn record_stop(&self, stop: Stop) -> Result<()> {
        self.dir.replace(files::STOP, &record::encode(&Recorded { stop }))
    }
}
