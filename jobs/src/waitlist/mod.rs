//! One user's tickets, kept in memory and in order, so that each is read only once.

mod conditions;

use std::collections::{HashMap, HashSet};
use std::time::{Duration, Instant};

use gpudibs_policy::Waiting;
use gpudibs_pool::{Error, Pool, Result, Timestamp, parallel_map};

use crate::dependency_list::ListReader;
use crate::max_running::Placed;
use crate::ticket_copies::TicketCopies;
use crate::{AttemptId, Circumstances, Eligibility, Ticket, Tickets};

/// A list with more tickets than this is not read again at every change. Its length decides, and not the time that a
/// listing took, which on a busy machine would upset the order of a short list.
const SHORT: usize = 64;
/// How many tickets are read before they are added, which bounds the memory that it takes.
const AT_A_TIME: usize = 1024;
/// With more unread tickets than this, their [copies](TicketCopies) are tried first.
const FEW: usize = 16;
/// Two changes this close together may leave a folder with the same time.
const TICK: Duration = Duration::from_secs(1);
/// How soon an unreadable ticket is read again, since the fault may have been temporary.
const REREAD_DAMAGED: Duration = Duration::from_secs(30);

/// How soon it is checked again that a job still waits for its victims.
const AWAITS_VICTIMS: Duration = Duration::from_secs(2);

pub struct Entry {
    pub id: AttemptId,
    pub ticket: Ticket,
    pub is_starting: bool,
    /// The attempt has a claim, and so will never need starting.
    pub is_claimed: bool,
    /// The attempt could not be started here, and is not tried again until this time.
    pub backoff_until: Option<Instant>,
    /// Pre-emptible jobs are giving way to the attempt, here or on another host. That is taken to hold until this time.
    pub awaits_victims_until: Option<Instant>,
    /// How often it could not be started here.
    failures: u32,
    /// The batch's `--max-running` is used up by other jobs.
    pub is_throttled: bool,
    /// Its ticket has dependencies, which may have been struck off here.
    pub has_dependencies: bool,
    name: String,
    inode: u64,
}

impl Entry {
    fn new(id: AttemptId, ticket: Ticket, inode: u64) -> Entry {
        Entry {
            name: id.to_string(),
            has_dependencies: ticket.has_dependencies(),
            id,
            ticket,
            is_starting: false,
            is_claimed: false,
            backoff_until: None,
            awaits_victims_until: None,
            failures: 0,
            is_throttled: false,
            inode,
        }
    }

    /// A fault may well pass, so the first pause is short. It doubles up to a minute.
    pub fn back_off(&mut self) {
        self.backoff_until = Some(Instant::now() + Duration::from_millis(500 << self.failures.min(7)));
        self.failures += 1;
    }

    pub fn await_victims(&mut self) {
        self.awaits_victims_until = Some(Instant::now() + AWAITS_VICTIMS);
    }

    /// Whether the attempt is as good as started, and so counts against limits.
    pub fn is_under_way(&self) -> bool {
        self.is_starting || (self.awaits_victims_until.is_some() && !self.is_claimed)
    }

    /// The user's limit on GPUs is left to the scheduler, which counts the starts that it plans.
    pub fn circumstances(&self) -> Circumstances {
        Circumstances { is_throttled: self.is_throttled, ..Circumstances::default() }
    }

    /// Whether this runner would start the job if it had room.
    pub fn is_ready(&self, now: Timestamp) -> bool {
        let is_available = self.backoff_until.is_none() && !self.is_under_way() && !self.is_claimed;
        is_available && Eligibility::of(&self.ticket, self.circumstances(), now) == Eligibility::Ready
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
    /// Whether the dependencies and batches that the entries wait for must be checked again.
    pub conditions_are_stale: bool,
    folder_time: Timestamp,
    /// When `folder_time` was first seen, for as long as a second change could hide behind the same time.
    unconfirmed_since: Option<Instant>,
    /// The folder has changed since it was listed.
    is_behind: bool,
    changed_at: Option<Timestamp>,
    listed: Option<(Instant, Duration)>,
    damaged_read_at: Instant,
    /// The host whose runner reads the list, if any.
    host: String,
    /// For each batch with a limit, by its id.
    places: HashMap<String, Placed>,
    lists: ListReader,
}

impl Waitlist {
    pub fn new(user: &str) -> Waitlist {
        Waitlist {
            user: user.into(),
            entries: Vec::new(),
            damaged: HashMap::new(),
            is_missing: false,
            edition: 0,
            conditions_are_stale: true,
            folder_time: Timestamp::default(),
            unconfirmed_since: None,
            is_behind: true,
            changed_at: None,
            listed: None,
            damaged_read_at: Instant::now(),
            host: String::new(),
            places: HashMap::new(),
            lists: ListReader::default(),
        }
    }

    /// For a runner on this host.
    pub fn on(host: &str, user: &str) -> Waitlist {
        Waitlist { host: host.into(), ..Waitlist::new(user) }
    }

    pub fn read(pool: &Pool, user: &str) -> Waitlist {
        let mut list = Waitlist::new(user);
        list.refresh(pool);
        list
    }

    /// Lets the jobs take part again whose pause is over.
    pub fn end_backoffs(&mut self) {
        let now = Instant::now();
        for entry in &mut self.entries {
            entry.backoff_until.take_if(|until| *until <= now);
            entry.awaits_victims_until.take_if(|until| *until <= now);
        }
    }

    /// How many GPUs the user's jobs are about to get from pre-emptible ones.
    pub fn awaited_gpus(&self) -> u32 {
        let awaiting = self.entries.iter().filter(|entry| entry.is_under_way() && !entry.is_starting);
        awaiting.map(|entry| entry.ticket.needs.total_gpus()).fold(0, u32::saturating_add)
    }

    pub fn wants_several_gpus(&self) -> bool {
        self.entries.iter().any(|entry| entry.ticket.needs.counted_gpus() > 1)
    }

    fn is_short(&self) -> bool {
        self.entries.len() <= SHORT
    }

    /// Checks the folder's time. If that has changed, or is too new to trust and `is_suspect` is set, a short list is
    /// read again. A long list is read again only if a ticket was replaced.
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
            || (is_suspect && self.unconfirmed_since.is_some())
            || self.unconfirmed_since.is_some_and(|since| since.elapsed() > TICK)
            || (!self.damaged.is_empty() && self.damaged_read_at.elapsed() > REREAD_DAMAGED);
        self.unconfirmed_since.take_if(|since| since.elapsed() > TICK);
        if time != self.folder_time {
            (self.folder_time, self.unconfirmed_since) = (time, Some(Instant::now()));
        }
        (self.is_behind, self.conditions_are_stale) =
            (self.is_behind || is_stale, self.conditions_are_stale || is_stale);
        if self.is_behind && (self.is_short() || tickets.changed_at() != self.changed_at) {
            self.list(pool, &tickets);
        }
    }

    /// How long until a list that is behind may be read, so that it takes no more than a fiftieth of the time.
    pub fn next_listing(&self) -> Option<Duration> {
        let wait = |(at, cost): (Instant, Duration)| {
            (cost * 50).min(Duration::from_secs(2)).saturating_sub(at.elapsed())
        };
        (self.is_behind && !self.is_missing).then(|| self.listed.map_or(Duration::ZERO, wait))
    }

    /// Calls [`Waitlist::refresh`] if a listing is due. Returns whether a ticket is new or has changed.
    pub fn list_if_due(&mut self, pool: &Pool) -> bool {
        let is_due = self.next_listing() == Some(Duration::ZERO);
        is_due && self.refresh(pool)
    }

    /// Catches up with the folder, whatever its time. Returns whether a ticket is new or has changed.
    pub fn refresh(&mut self, pool: &Pool) -> bool {
        Tickets::of(pool, &self.user).ok().flatten().is_some_and(|tickets| self.list(pool, &tickets))
    }

    /// Marks the folder's time as unconfirmed, so that [`Waitlist::catch_up`] does not rely on it.
    pub fn mark_stale(&mut self) {
        self.unconfirmed_since.get_or_insert_with(Instant::now);
    }

    fn list(&mut self, pool: &Pool, tickets: &Tickets) -> bool {
        let began = Instant::now();
        // If it fails, the next try comes after a pause.
        self.listed = Some((began, Duration::from_millis(20)));
        let Ok(listing) = tickets.dir.first_entries() else { return false };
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
        (self.is_behind, self.conditions_are_stale, self.edition) = (false, true, self.edition + 1);
        self.damaged
            .retain(|name, (inode, _)| listed.get(name) == Some(inode) && listed.remove(name).is_some());
        self.listed = Some((Instant::now(), began.elapsed()));

        let before = self.entries.len();
        self.read_all(pool, tickets, listed);
        let has_news = self.entries.len() > before;
        if has_news {
            self.sort();
        }
        has_news
    }

    /// `unread` has the inode of each ticket, by its name.
    fn read_all(&mut self, pool: &Pool, tickets: &Tickets, mut unread: HashMap<String, u64>) {
        let mut copies = (unread.len() > FEW).then(|| TicketCopies::read(pool, &self.user, self.changed_at));
        unread.retain(|name, &mut inode| {
            let copy =
                copies.as_ref().and_then(|copies| Some((copies.get(name, inode)?, AttemptId::parse(name)?)));
            copy.map(|(ticket, id)| self.entries.push(Entry::new(id, ticket, inode))).is_none()
        });
        let mut unread = Vec::from_iter(unread);
        unread.sort();
        for some in unread.chunks(AT_A_TIME) {
            for ((name, inode), read) in some.iter().zip(parallel_map(some, |(name, _)| read(tickets, name)))
            {
                if let (Some(copies), Ok((_, Some(ticket)))) = (&mut copies, &read) {
                    copies.add(name, *inode, ticket);
                }
                self.add(name, *inode, read);
            }
        }
        if let Some(copies) = copies.filter(|_| unread.len() > FEW) {
            let names = HashSet::<&str>::from_iter(self.entries.iter().map(|entry| entry.name.as_str()));
            copies.save(pool, &self.user, |name| names.contains(name));
        }
    }

    /// Reads one ticket by its name, whatever a listing says.
    pub fn load(&mut self, tickets: &Tickets, id: &AttemptId) {
        self.entries.retain(|entry| entry.id != *id);
        let name = id.to_string();
        self.add(&name, 0, read(tickets, &name));
        self.conditions_are_stale = true;
        self.sort();
    }

    /// Adds a job that has no ticket yet, to see where it would stand.
    pub fn add_provisional(&mut self, id: AttemptId, ticket: Ticket) {
        self.entries.push(Entry::new(id, ticket, 0));
        self.sort();
    }

    pub fn find(&mut self, id: &AttemptId) -> Option<&mut Entry> {
        self.entries.iter_mut().find(|entry| entry.id == *id)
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

    /// Adds a ticket that has not been written, for a dry run.
    pub fn suppose(&mut self, id: &AttemptId, ticket: &Ticket) {
        self.entries.push(Entry::new(id.clone(), ticket.clone(), 0));
        self.sort();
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
