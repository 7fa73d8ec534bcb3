from energyql.cli import main

main()
