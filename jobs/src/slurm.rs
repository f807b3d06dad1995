//! What an attempt asks of Slurm, and what Slurm calls it.

use gpudibs_pool::{Result, record, text};
use serde::{Deserialize, Serialize};

use crate::{Attempt, files};

/// In `job.json`, with the pool's defaults filled in.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SlurmAsk {
    pub partition: Option<String>,
    pub qos: Option<String>,
    pub account: Option<String>,
    /// On each node, as are the memory and the job's GPUs.
    pub cpus: Option<u32>,
    pub mem: Option<String>,
    /// If it is set, even to 1, each node is told its rank.
    pub nodes: Option<u32>,
    pub options: Vec<String>,
    /// The text around the batch script's one command.
    pub template: Option<String>,
}

/// `slurm.json`
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sent {
    /// `123`, or `123_4` for a task of an array.
    pub slurm_job_id: String,
    /// How many tasks that array has.
    pub array_size: Option<usize>,
    /// If Slurm is done with that job before the attempt has started, it needs a new one.
    #[serde(default)]
    pub send_again: bool,
}

impl Sent {
    /// The id of the whole array, or else of the job.
    pub fn whole(&self) -> &str {
        self.slurm_job_id.split('_').next().unwrap_or_default()
    }
}

/// It goes into argument lists, and may come from another user's folder.
pub fn is_slurm_id(text: &str) -> bool {
    text.len() < 40
        && text.splitn(2, '_').all(|part| !part.is_empty() && part.bytes().all(|byte| byte.is_ascii_digit()))
}

impl Attempt {
    pub fn sent(&self) -> Result<Option<Sent>> {
        Ok(record::read::<Sent>(&self.dir, files::SENT)?.filter(|sent| is_slurm_id(&sent.slurm_job_id)))
    }

    /// Should a power cut undo it, the attempt is sent again, and its claim lets it run once.
    pub fn set_sent(&self, sent: &Sent) -> Result<()> {
        self.dir.remove(files::DEFERRED)?;
        self.dir.replace(files::SENT, &record::encode(sent))
    }

    /// Why the attempt waits in the pool, if it does.
    pub fn deferral(&self) -> Option<String> {
        text::last_line(&self.tail_of(files::DEFERRED))
    }

    pub fn defer(&self, why: &str) -> Result<()> {
        if self.deferral().as_deref() == Some(why) {
            return Ok(());
        }
        self.dir.replace_unsynced(files::DEFERRED, format!("{why}\n").as_bytes())
    }
}
