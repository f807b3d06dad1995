//! At which addresses the hosts of one job reach each other.
//!
//! Only the hosts' own interfaces count. A host's name often leads to 127.0.1.1 on that host, or is known to ssh alone.

use std::collections::HashSet;
use std::net::{IpAddr, Ipv4Addr};

use serde::{Deserialize, Serialize};

/// One host's side of the network.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Network {
    /// The same for hosts that share one machine's loopback.
    pub namespace: String,
    /// Those that are up, less the loopback and link-local addresses.
    pub interfaces: Vec<Interface>,
    /// What the host's `address` in the settings names.
    pub named: Option<Interface>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    /// `None` for an address from the settings that the host does not have itself, as behind NAT.
    pub name: Option<String>,
    pub address: IpAddr,
    pub prefix_length: u32,
    pub has_default_route: bool,
}

impl Interface {
    pub fn loopback() -> Interface {
        Interface {
            name: Some("lo".into()),
            address: Ipv4Addr::LOCALHOST.into(),
            prefix_length: 8,
            has_default_route: false,
        }
    }

    fn is_in_subnet_of(&self, other: &Interface) -> bool {
        let common_bits = match (self.address, other.address) {
            (IpAddr::V4(own), IpAddr::V4(theirs)) => (own.to_bits() ^ theirs.to_bits()).leading_zeros(),
            (IpAddr::V6(own), IpAddr::V6(theirs)) => (own.to_bits() ^ theirs.to_bits()).leading_zeros(),
            _ => return false,
        };
        common_bits >= self.prefix_length.max(other.prefix_length)
    }
}

impl Network {
    /// The best first: IPv4, and then the interface of the default route.
    fn choices(&self) -> Vec<&Interface> {
        let mut all = Vec::from_iter(&self.interfaces);
        all.sort_by_key(|interface| (interface.address.is_ipv6(), !interface.has_default_route));
        self.named.as_ref().map_or(all, |named| vec![named])
    }
}

/// An interface for each host: in a subnet that all have, or else the one of its default route. Fails with the position
/// of a host that has none.
pub fn interfaces_to_meet_on(hosts: &[&Network]) -> Result<Vec<Interface>, usize> {
    if hosts.iter().all(|host| host.namespace == hosts[0].namespace && host.named.is_none()) {
        return Ok(vec![Interface::loopback(); hosts.len()]);
    }
    let machines = HashSet::<_>::from_iter(hosts.iter().map(|host| &host.namespace)).len();
    let in_subnet_of = |first: &Interface| {
        let each =
            hosts.iter().map(|host| host.choices().into_iter().find(|it| it.is_in_subnet_of(first)).cloned());
        // Docker's bridge has the same address on every host, and leads to none of the others.
        let are_distinct =
            |all: &Vec<Interface>| HashSet::<_>::from_iter(all.iter().map(|it| it.address)).len() >= machines;
        each.collect::<Option<Vec<_>>>().filter(are_distinct)
    };
    let first_choices = || {
        hosts
            .iter()
            .enumerate()
            .map(|(at, host)| host.choices().first().map(|&it| it.clone()).ok_or(at))
            .collect()
    };
    hosts.iter().take(1).flat_map(|host| host.choices()).find_map(in_subnet_of).map_or_else(first_choices, Ok)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each host is its addresses in subnets of 24 bits, with that of the default route last.
    fn met(hosts: &[&str]) -> Result<Vec<String>, usize> {
        let network = |(at, text): (usize, &&str)| {
            let interface = |address: &str| Interface {
                name: None,
                address: address.parse().unwrap(),
                prefix_length: 24,
                has_default_route: text.ends_with(address),
            };
            Network {
                namespace: at.to_string(),
                interfaces: text.split_whitespace().map(interface).collect(),
                named: None,
            }
        };
        let networks = Vec::from_iter(hosts.iter().enumerate().map(network));
        Ok(interfaces_to_meet_on(&Vec::from_iter(&networks))?
            .iter()
            .map(|it| it.address.to_string())
            .collect())
    }

    #[test]
    fn a_common_subnet_goes_before_the_default_route_and_dockers_bridge_is_none() {
        assert_eq!(met(&["10.0.0.1 192.0.2.1", "10.0.0.2 192.0.2.2"]).unwrap(), ["192.0.2.1", "192.0.2.2"]);
        assert_eq!(met(&["10.0.0.1 192.0.2.1", "10.0.0.2"]).unwrap(), ["10.0.0.1", "10.0.0.2"]);
        assert_eq!(
            met(&["172.17.0.1 192.0.2.1", "172.17.0.1 198.51.100.2"]).unwrap(),
            ["192.0.2.1", "198.51.100.2"]
        );
        assert_eq!(met(&["10.0.0.1", ""]), Err(1));
    }
}
