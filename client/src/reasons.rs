//! What many hosts have to say, grouped so that a large pool stays readable.

/// A line for each reason, with the hosts that share it, so that a large pool stays readable.
pub fn by_host(reasons: impl IntoIterator<Item = (String, String)>) -> Vec<String> {
    let groups = by_reason(reasons);
    let alone = groups.iter().filter(|(hosts, _)| hosts.len() == 1);
    let width = alone.map(|(hosts, _)| hosts[0].len()).max().unwrap_or(0);
    groups.into_iter().map(|(hosts, reason)| format!("{:width$}  {reason}", hosts.join(", "))).collect()
}

pub fn by_reason(reasons: impl IntoIterator<Item = (String, String)>) -> Vec<(Vec<String>, String)> {
    let mut groups: Vec<(Vec<String>, String)> = Vec::new();
    for (host, reason) in reasons {
        match groups.iter_mut().find(|(_, known)| *known == reason) {
            Some((hosts, _)) => hosts.push(host),
            None => groups.push((vec![host], reason)),
        }
    }
    groups
}
