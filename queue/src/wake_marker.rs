//! The one file that the runner of a full host watches: see [`Tickets::wake_runners`](gpudibs_jobs::Tickets).

use std::time::{Duration, Instant};

use gpudibs_jobs::WAKE;
use gpudibs_pool::{Dir, KeptOpen, Pool, Timestamp};

const POLL: Duration = Duration::from_secs(60);

pub struct WakeMarker {
    file: Option<KeptOpen>,
    touched_at: Option<Timestamp>,
    polled_at: Instant,
}

impl WakeMarker {
    pub fn open(pool: &Pool) -> WakeMarker {
        let open = |home: &Dir| match home.keep_open(WAKE)? {
            None => home.touch(WAKE).and_then(|()| home.keep_open(WAKE)),
            file => Ok(file),
        };
        let file = pool.in_my_home(open).ok().flatten();
        WakeMarker {
            touched_at: file.as_ref().and_then(KeptOpen::touched_at),
            file,
            polled_at: Instant::now(),
        }
    }

    /// Whether the file has been touched since it was last polled. One that cannot be read always has.
    pub fn has_changed(&mut self, pool: &Pool) -> bool {
        if self.polled_at.elapsed() < POLL {
            return false;
        }
        let Some(touched_at) = self.file.as_ref().and_then(KeptOpen::touched_at) else {
            *self = WakeMarker::open(pool);
            return true;
        };
        self.polled_at = Instant::now();
        self.touched_at.replace(touched_at) != Some(touched_at)
    }
}
