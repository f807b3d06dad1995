//! A job's processes, as a tree.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use gpudibs_client::failure::Result;
use gpudibs_client::job::NodeProcess;
use gpudibs_policy::memory_size;
use gpudibs_pool::{duration, text};

use super::table::{Table, cell, styled};
use crate::output::{self, NOTE, PLAIN};

const LONGEST_COMMAND: usize = 100;

/// Each process must come after its parent.
pub fn print(processes: &[NodeProcess]) -> Result<()> {
    let Some(first) = processes.first() else { return Ok(()) };
    let skipped = usize::from(processes.iter().all(|other| other.host == first.host));
    let mut table = Table::new(&["HOST", "PID", "STATE", "CPU", "RAM", "PORTS", "COMMAND"][skipped..]);
    let mut depths = HashMap::new();
    for NodeProcess { host, process } in processes {
        let depth = depths.get(&(host, process.parent_pid)).map_or(0, |depth| depth + 1);
        depths.insert((host, process.pid), depth);
        let ports = BTreeSet::from_iter(process.listens.iter().map(|address| address.port()));
        let command = format!("{}{}", "  ".repeat(depth), text::clipped(&process.command, LONGEST_COMMAND));
        let cells = [
            cell(host),
            cell(format!("{}{}", process.pid, if process.main { "*" } else { "" })),
            cell(process.state.to_string()),
            cell(duration::format_elapsed(
                Duration::try_from_secs_f64(process.cpu_seconds).unwrap_or_default(),
            )),
            cell(memory_size(process.ram_mb)),
            cell(Vec::from_iter(ports.iter().map(u16::to_string)).join(",")),
            styled(if process.main { NOTE } else { PLAIN }, command),
        ];
        table.row(cells.into_iter().skip(skipped));
    }
    output::line("")?;
    table.print()
}
