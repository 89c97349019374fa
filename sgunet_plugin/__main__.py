from sgunet_plugin.cli import main

main()
