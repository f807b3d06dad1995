//! One user's tickets, kept in memory and in order, so that each is read only once.

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use gpudibs_policy::Waiting;
use gpudibs_pool::{Dir, Error, Pool, Result, Timestamp, side_by_side};

use crate::{AttemptId, Batch, End, Fates, Front, Ticket, Tickets};

/// A longer list is not read at every chance. Its length decides, and not the time that a listing
/// took, which on a busy machine would upset the order of a short one.
const SHORT: usize = 64;
/// How many tickets are read before they are added, which bounds the memory that it takes.
const AT_A_TIME: usize = 1024;
/// Two changes this close together may leave a folder with the same time.
const TICK: Duration = Duration::from_secs(1);
/// A ticket that could not be read may have met a passing fault.
const REREAD_DAMAGED: Duration = Duration::from_secs(30);

pub struct Entry {
    pub id: AttemptId,
    pub ticket: Ticket,
    pub is_starting: bool,
    /// It has a claim, and so will never need starting.
    pub is_struck_off: bool,
    /// It could not be started here, and is not tried until then.
    pub aside_until: Option<Instant>,
    /// How often it could not be started here.
    failures: u32,
    /// Enough earlier jobs of its batch are unfinished.
    pub is_throttled: bool,
    name: String,
    inode: u64,
}

impl Entry {
    fn new(id: AttemptId, ticket: Ticket, inode: u64) -> Entry {
        Entry {
            name: id.to_string(),
            id,
            ticket,
            is_starting: false,
            is_struck_off: false,
            aside_until: None,
            failures: 0,
            is_throttled: false,
            inode,
        }
    }

    /// A fault may well pass, so the first pause is short. It doubles up to a minute.
    pub fn back_off(&mut self) {
        self.aside_until = Some(Instant::now() + Duration::from_millis(500 << self.failures.min(7)));
        self.failures += 1;
    }

    /// Whether only room is missing.
    pub fn is_ready(&self, now: Timestamp) -> bool {
        let ticket = &self.ticket;
        !ticket.held
            && ticket.after.is_empty()
            && ticket.not_before.is_none_or(|time| time <= now)
            && self.aside_until.is_none()
            && !(self.is_throttled || self.is_starting || self.is_struck_off)
    }
}

pub struct Waitlist {
    pub user: String,
    /// By priority, then by age.
    pub entries: Vec<Entry>,
    /// Tickets that cannot be read, by name, with their inode numbers.
    pub damaged: HashMap<String, (u64, Error)>,
    pub is_missing: bool,
    /// Counts the occasions on which an entry may have changed.
    pub edition: u64,
    /// Whether the jobs that these wait for need another look.
    pub doubts_conditions: bool,
    folder_time: Timestamp,
    /// When that time was first seen, until it can be trusted.
    doubted_since: Option<Instant>,
    /// The folder has changed since it was listed.
    is_behind: bool,
    changed_at: Option<Timestamp>,
    listed: Option<(Instant, Duration)>,
    damaged_read_at: Instant,
    fronts: HashMap<String, Front>,
}

impl Waitlist {
    pub fn new(user: &str) -> Waitlist {
        Waitlist {
            user: user.into(),
            entries: Vec::new(),
            damaged: HashMap::new(),
            is_missing: false,
            edition: 0,
            doubts_conditions: true,
            folder_time: Timestamp::default(),
            doubted_since: None,
            is_behind: true,
            changed_at: None,
            listed: None,
            damaged_read_at: Instant::now(),
            fronts: HashMap::new(),
        }
    }

    pub fn read(pool: &Pool, user: &str) -> Waitlist {
        let mut list = Waitlist::new(user);
        list.refresh(pool);
        list
    }

    pub fn wants_several_gpus(&self) -> bool {
        self.entries.iter().any(|entry| entry.ticket.needs.gpus > 1)
    }

    fn is_short(&self) -> bool {
        self.entries.len() <= SHORT
    }

    /// Looks at the folder's time. If that has changed, or `is_suspect` and too new to tell, a short list is
    /// read again. A long one is only if a ticket was replaced.
    pub fn catch_up(&mut self, pool: &Pool, is_suspect: bool) {
        let tickets = Tickets::of(pool, &self.user).ok().flatten();
        self.is_missing = tickets.is_none();
        let Some((time, tickets)) =
            tickets.and_then(|tickets| Some((tickets.dir.changed_at().ok()?, tickets)))
        else {
            return;
        };
        // The time is trusted once the folder has been listed a tick after it was first seen.
        let is_stale = time != self.folder_time
            || (is_suspect && self.doubted_since.is_some())
            || self.doubted_since.is_some_and(|since| since.elapsed() > TICK)
            || (!self.damaged.is_empty() && self.damaged_read_at.elapsed() > REREAD_DAMAGED);
        self.doubted_since.take_if(|since| since.elapsed() > TICK);
        if time != self.folder_time {
            (self.folder_time, self.doubted_since) = (time, Some(Instant::now()));
        }
        (self.is_behind, self.doubts_conditions) =
            (self.is_behind || is_stale, self.doubts_conditions || is_stale);
        if self.is_behind && (self.is_short() || tickets.changed_at() != self.changed_at) {
            self.list(&tickets);
        }
    }

    /// How long until a list that is behind may be read, so that it takes no more than a fiftieth of the time.
    pub fn next_listing(&self) -> Option<Duration> {
        let wait = |(at, cost): (Instant, Duration)| {
            (cost * 50).min(Duration::from_secs(2)).saturating_sub(at.elapsed())
        };
        (self.is_behind && !self.is_missing).then(|| self.listed.map_or(Duration::ZERO, wait))
    }

    /// Returns as [`Waitlist::refresh`] does.
    pub fn list_if_due(&mut self, pool: &Pool) -> bool {
        let is_due = self.next_listing() == Some(Duration::ZERO);
        is_due && self.refresh(pool)
    }

    /// Catches up with the folder, whatever its time. Returns whether a ticket is new or has changed.
    pub fn refresh(&mut self, pool: &Pool) -> bool {
        Tickets::of(pool, &self.user).ok().flatten().is_some_and(|tickets| self.list(&tickets))
    }

    /// Has the next look take nothing for granted.
    pub fn doubt(&mut self) {
        self.doubted_since.get_or_insert_with(Instant::now);
    }

    fn list(&mut self, tickets: &Tickets) -> bool {
        let began = Instant::now();
        // If it fails, the next try comes after a pause.
        self.listed = Some((began, Duration::from_millis(20)));
        let Ok(listing) = tickets.dir.entries() else { return false };
        let mut listed: HashMap<String, u64> =
            listing.into_iter().map(|entry| (entry.name, entry.inode)).collect();
        let changed_at = tickets.changed_at();
        let rereads = std::mem::replace(&mut self.changed_at, changed_at) != changed_at;
        if rereads || self.damaged_read_at.elapsed() > REREAD_DAMAGED {
            self.damaged_read_at = began;
            self.damaged.clear();
        }
        self.entries.retain_mut(|entry| match listed.get(&entry.name) {
            Some(&inode) if [inode, 0].contains(&entry.inode) && !rereads => {
                entry.inode = inode;
                listed.remove(&entry.name).is_some()
            }
            Some(_) => false,
            // A listing can be stale, and so lack a ticket that was handed over by its name.
            None => entry.inode == 0 && tickets.dir.has(&entry.name).unwrap_or(true),
        });
        (self.is_behind, self.doubts_conditions, self.edition) = (false, true, self.edition + 1);
        self.damaged
            .retain(|name, (inode, _)| listed.get(name) == Some(inode) && listed.remove(name).is_some());
        self.listed = Some((Instant::now(), began.elapsed()));

        let before = self.entries.len();
        let unread = Vec::from_iter(listed);
        for some in unread.chunks(AT_A_TIME) {
            let read = side_by_side(some, |(name, _)| read(tickets, name));
            some.iter().zip(read).for_each(|((name, inode), read)| self.add(name, *inode, read));
        }
        let has_news = self.entries.len() > before;
        if has_news {
            self.sort();
        }
        has_news
    }

    /// Reads one ticket by its name, whatever a listing says.
    pub fn load(&mut self, tickets: &Tickets, id: &AttemptId) {
        self.entries.retain(|entry| entry.id != *id);
        let name = id.to_string();
        self.add(&name, 0, read(tickets, &name));
        self.doubts_conditions = true;
        self.sort();
    }

    /// Adds a job that has no ticket yet, to see where it would stand.
    pub fn pencil_in(&mut self, id: AttemptId, ticket: Ticket) {
        self.entries.push(Entry::new(id, ticket, 0));
        self.sort();
    }

    pub fn find(&mut self, id: &AttemptId) -> Option<&mut Entry> {
        self.entries.iter_mut().find(|entry| entry.id == *id)
    }

    /// Looks at the other jobs that these wait for. Returns the attempts that can never start.
    pub fn check_conditions(&mut self, pool: &Pool) -> Result<Vec<(AttemptId, End)>> {
        if !self.doubts_conditions {
            return Ok(Vec::new());
        }
        self.edition += 1;
        if self.entries.iter().all(|entry| entry.ticket.after.is_empty() && entry.ticket.throttle.is_none()) {
            (self.fronts, self.doubts_conditions) = (HashMap::new(), false);
            return Ok(Vec::new());
        }
        let jobs = pool.jobs()?;
        self.doubts_conditions = false;
        self.check_batches(pool, &jobs);
        Ok(self.check_dependencies(pool, &jobs))
    }

    fn check_batches(&mut self, pool: &Pool, jobs: &Dir) {
        let mut limits: HashMap<&String, u32> = HashMap::new();
        for (id, most) in self.entries.iter().filter_map(|entry| entry.ticket.throttle.as_ref()) {
            limits.entry(id).and_modify(|known| *known = (*known).max(*most)).or_insert(*most);
        }
        self.fronts.retain(|id, _| limits.contains_key(id));
        for (id, most) in limits {
            let advance = |batch| self.fronts.entry(id.clone()).or_default().advance(&batch, jobs, most);
            match Batch::open(pool, &self.user, id).and_then(|batch| batch.map(advance).transpose()) {
                Ok(Some(())) => {}
                // With its folder deleted, a batch holds nothing back.
                Ok(None) => drop(self.fronts.remove(id)),
                Err(_) => {
                    self.fronts.entry(id.clone()).or_default();
                    self.doubts_conditions = true;
                }
            }
        }
        for entry in &mut self.entries {
            let throttle =
                entry.ticket.throttle.as_ref().and_then(|(id, most)| Some((self.fronts.get(id)?, *most)));
            entry.is_throttled = throttle.is_some_and(|(front, most)| !front.admits(&entry.id.job, most));
        }
    }

    /// Strikes off the dependencies that are met.
    fn check_dependencies(&mut self, pool: &Pool, jobs: &Dir) -> Vec<(AttemptId, End)> {
        let mut fates = Fates::new(pool, jobs);
        let awaited: HashSet<_> = self
            .entries
            .iter()
            .flat_map(|entry| &entry.ticket.after)
            .map(|dependency| &dependency.job)
            .collect();
        if awaited.is_empty() {
            return Vec::new();
        }
        // A job that still waits has not ended, so of thousands only a few need looking at.
        let blocked = self.entries.iter().filter(|entry| {
            entry.aside_until.is_none()
                && !entry.is_starting
                && !entry.is_struck_off
                && awaited.contains(&entry.id.job)
        });
        blocked.for_each(|entry| fates.assume_unfinished(&entry.id.job));
        let doom =
            |entry: &mut Entry| fates.strike_off(&mut entry.ticket.after).map(|end| (entry.id.clone(), end));
        let doomed = self.entries.iter_mut().filter_map(doom).collect();
        // Only the end of one of this user's own jobs changes the folder's time.
        self.doubts_conditions |= fates.awaited_users.iter().any(|user| user.as_ref() != Some(&self.user));
        doomed
    }

    /// The jobs that lack only room, each keyed by its position in `entries`.
    pub fn ready(&self, now: Timestamp) -> Vec<Waiting<'_>> {
        let ready = self.entries.iter().enumerate().filter(|(_, entry)| entry.is_ready(now));
        ready
            .map(|(key, entry)| Waiting {
                key,
                needs: &entry.ticket.needs,
                time_limit: entry.ticket.time_limit(),
                waited: now.since(entry.ticket.not_before.unwrap_or(entry.ticket.submitted_at)),
            })
            .collect()
    }

    fn add(&mut self, name: &str, inode: u64, read: Result<(AttemptId, Option<Ticket>)>) {
        match read {
            Ok((id, ticket)) => self.entries.extend(ticket.map(|ticket| Entry::new(id, ticket, inode))),
            Err(error) => drop(self.damaged.insert(name.into(), (inode, error))),
        }
    }

    fn sort(&mut self) {
        self.entries.sort_by(|a, b| (a.ticket.rank(), &a.name).cmp(&(b.ticket.rank(), &b.name)));
    }
}

fn read(tickets: &Tickets, name: &str) -> Result<(AttemptId, Option<Ticket>)> {
    let nameless =
        || Error::Damaged { path: tickets.dir.join(name), why: "it is not named after a job".into() };
    let id = AttemptId::parse(name).ok_or_else(nameless)?;
    tickets.read(&id).map(|ticket| (id, ticket))
}
