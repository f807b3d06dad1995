//! Asking about GPUs, locks and bookings, and making bookings.

use std::time::Duration;

use gpudibs_jobs::rests::CardRecords;
use gpudibs_locks::{Booking, Locks};
use gpudibs_policy::Needs;
use gpudibs_pool::{account, duration};

use crate::backend::{BookingTime, Feature, GpuWatch, HostReport, LockReport, NewBooking, Ranking};
use crate::client::Client;
use crate::failure::{Failure, Result};
use crate::request::GpuOptions;
use crate::resolve;
use crate::rests::RestReport;

impl Client {
    /// The cards of the hosts in lists such as `gpu[01-04]`, or of all hosts. If `is_cached`, no host is asked.
    pub fn gpus(&self, hosts: &[String], is_cached: bool) -> Result<Vec<HostReport>> {
        let needs = Needs { hosts: self.hosts_named(hosts)?, ..Needs::default() };
        if is_cached {
            self.backend.require(Feature::CachedGpus)?;
        }
        self.backend.gpus(&needs, is_cached)
    }

    pub fn watch_gpus(&self, hosts: &[String], interval: Duration) -> Result<GpuWatch> {
        self.backend.watch_gpus(Needs { hosts: self.hosts_named(hosts)?, ..Needs::default() }, interval)
    }

    /// Forgets the user's failures on the cards of these hosts, or of all hosts. Returns the rests that this has ended.
    pub fn end_rests(&self, hosts: &[String]) -> Result<Vec<RestReport>> {
        self.backend.require(Feature::EndRest)?;
        let (hosts, mut records) = (self.hosts_named(hosts)?, CardRecords::all(&self.pool));
        records.0.retain(|_, record| hosts.is_empty() || hosts.contains(&record.host));
        records.forget(&self.pool).map(|()| RestReport::all(&records)).map_err(Failure::from)
    }

    pub fn locks(&self) -> Result<Vec<LockReport>> {
        self.backend.locks()
    }

    /// All cards, in the order in which a job with these options and this time limit would take them.
    pub fn rank(&self, options: &GpuOptions, time: Option<Duration>) -> Result<Ranking> {
        self.backend.require(Feature::Advise)?;
        let needs = options.needs(self)?;
        if needs.gpus == 0 {
            return Err(Failure::usage("a job without a GPU has no cards to rank"));
        }
        let time_limit = resolve::time_limit(self, time)?;
        let ranking = self.backend.rank(needs, time_limit);
        if self.backend.reconsider_vendor() {
            self.backend.rank(options.needs(self)?, time_limit)
        } else {
            ranking
        }
    }

    pub fn book(&self, options: &GpuOptions, time: BookingTime, note: Option<&str>) -> Result<NewBooking> {
        self.backend.require(Feature::Book)?;
        let needs = options.needs(self)?;
        if needs.gpus == 0 {
            return Err(Failure::usage("a booking needs at least one GPU"));
        }
        if let Some(most) = self.pool.settings.bookings.max_length.filter(|&most| time.length > most) {
            let [asked, most] = [time.length, most].map(duration::format);
            return Err(Failure::usage(format!("a booking of {asked} is above the pool's limit of {most}")));
        }
        self.with_right_vendor(|| self.backend.book(&options.needs(self)?, time, note))
    }

    pub fn bookings(&self) -> Result<Vec<Booking>> {
        self.backend.require(Feature::Bookings)?;
        let (bookings, errors) = Locks::open(&self.pool)?.all_bookings()?;
        errors.iter().for_each(|error| self.warn(error.to_string()));
        Ok(bookings)
    }

    /// The bookings whose ids start with these words, if the user may give them all back.
    pub fn bookings_to_give_back(&self, words: &[String]) -> Result<Vec<Booking>> {
        self.backend.require(Feature::Unbook)?;
        let (all, me) = (self.bookings()?, account::my_name());
        let may_change = |booking: &Booking| {
            booking.user == me || self.pool.owner().is_ok_and(|uid| uid == account::my_uid())
        };
        let find =
            |word: &String| match all
                .iter()
                .filter(|it| !word.is_empty() && it.booking_id.starts_with(word))
                .collect::<Vec<_>>()[..]
            {
                [booking] if may_change(booking) => Ok(booking.clone()),
                [booking] => Err(Failure::failed(format!(
                    "booking {word} is {}'s; only they and the pool's owner can give it back",
                    booking.user
                ))),
                [] => Err(Failure::usage(format!("there is no booking `{word}`"))
                    .hint("`gpudibs bookings` lists them")),
                _ => Err(Failure::usage(format!("`{word}` could mean several bookings"))),
            };
        words.iter().map(find).collect()
    }

    pub fn unbook(&self, booking: &Booking) -> Result<()> {
        self.backend.unbook(booking)
    }
}
