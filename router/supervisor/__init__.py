"""GPU discovery, placement, process trees and restarts."""
