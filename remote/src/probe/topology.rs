//! Where a card sits on the PCI bus.

/// `0000:3b:00.0`, as Linux has it. The driver writes the domain with eight digits, in capitals.
pub fn bus_id(reported: &str) -> Option<String> {
    let (domain, rest) = reported.trim().split_once(':')?;
    let is_plain = rest.bytes().all(|byte| byte.is_ascii_hexdigit() || b":.".contains(&byte));
    is_plain.then_some(format!("{:04x}:{}", u32::from_str_radix(domain, 16).ok()?, rest.to_lowercase()))
}

/// The bridges from its root to the card, and the card, with slashes between them.
pub fn pci_path(bus_id: &str) -> String {
    let link = std::fs::read_link(format!("/sys/bus/pci/devices/{bus_id}")).unwrap_or_default();
    link.to_string_lossy().split_once("/devices/").map_or(bus_id, |(_, path)| path).into()
}
